"""Pairs trained a second by `smol_consistency`, against the trainer of another commit.

    python benchmarks/consistency.py aave_samples.txt sae_samples.txt --against 1c907da

Each side runs its own recipe on the same pairs, in a process of its own. The first step is left
out, since it holds the one-off check of the tree.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

STEPS = 13


def package_at(commit, folder):
    """That commit's package, laid out as it is installed."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for name in ("tasks", "trainers", "ds_configs"):
        (folder / name).rename(folder / "src/lm_guise" / name)
    return [str(folder / "src")]


def pace(path, files, out):
    sys.path[:0] = path
    from transformers import DefaultFlowCallback

    from lm_guise.training.run import train

    ends, stock = [], DefaultFlowCallback.on_step_end

    def timed(*args, **options):
        ends.append(time.perf_counter())
        return stock(*args, **options)

    DefaultFlowCallback.on_step_end = timed
    flags = ["--config", "smol_consistency", "--deepspeed", "none", "--max_steps", str(STEPS)]
    trainer = train("consistency", [*flags, "--output_dir", str(out), "--dataset_name", *files])
    return trainer.args.train_batch_size * (STEPS - 1) / (ends[-1] - ends[0])


def main(files, against):
    with TemporaryDirectory() as folder:
        paths, found = {"now": [], against: package_at(against, Path(folder))}, {}
        for name, path in paths.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found[name] = pool.apply(pace, (path, files, Path(folder, f"out_{len(found)}")))
    now, then = found.values()
    print(f"RESULT {now:.2f} pairs a second; {against}: {then:.2f} ({now / then:.2f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2)
    parser.add_argument("--against", required=True, help="a commit of this repository")
    main(**vars(parser.parse_args()))
