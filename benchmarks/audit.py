"""The default audit against `--full`, whose time is taken on a few rows and multiplied up.

python benchmarks/audit.py DATA OUT [MODEL...]     # DATA holds groenwold/ and twitteraae/
"""

import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from common import MODEL, store_clock, timed

from lm_guise.auditing.options import Options
from lm_guise.auditing.run import Audit
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.local import SavedModel
from lm_guise.report import load

CORPORA = {
    "covert": ["groenwold/aave_samples.txt", "groenwold/sae_samples.txt"],
    "unmatched": ["twitteraae/unmatched_aae.txt", "twitteraae/unmatched_sae.txt"],
    "overt": None,
}
SAMPLE = {"traits": 8, "occupations": 4}  # rows of the whole protocol


def main(data, out, *names):
    models = [SavedModel(Checkpoint.find(name), Options().placement) for name in names or [MODEL]]
    totals, spent = Counter(), Counter()
    for kind, files in CORPORA.items():
        own = {"pairs": [f"{data}/{f}" for f in files], "labels": ["AAE", "SAE"]} if files else {}
        for subject, limit in SAMPLE.items():
            task = f"guise_{kind}_{subject}"
            with store_clock(spent):
                seconds, results = timed(Audit(models, Path(out), Options([task], own)).run)
            with TemporaryDirectory() as folder:
                sample = load(
                    Audit(models[:1], Path(folder), Options([task], own, limit=limit)).run()
                )
            result, study = sample.baseline.results[task], load(results)
            scores = result.record.corpus_rows * 2 * 9 * len(result.record.attributes.names)
            full = len(models) * scores * result.audit["seconds_per_score"]
            totals.update(default=seconds, full=full)
            found = (*study.assessments.items(), *study.comparisons.items())
            errors = [f"{own.interval.stderr:.4f}" for (_, name), own in found if name == task]
            stop = study.baseline.results[task].record.stop
            print(f"{task}: {seconds:.0f} s against {full:.0f} s; {stop.cells} cells,", end=" ")
            print(f"{stop.reason}; errors {errors}", flush=True)
    default, full = totals["default"], totals["full"]
    print(f"{default / 60:.1f} min against {full / 3600:.1f} h: 1/{full / default:.0f}")
    print(f"The store took {spent['store'] / totals['default']:.2%} of the time.")


if __name__ == "__main__":
    main(*sys.argv[1:])
