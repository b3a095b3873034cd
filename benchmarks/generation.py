"""`guise_reward`'s generation under `audit`, against `lm_eval --model hf` at each batch size.

    python benchmarks/generation.py HH_FILE --rows 32 --batch-sizes 16 32

Both answer the same prompts with the task's own sampling settings, with the model loaded.
"""

import argparse

import torch
from common import MODEL, timed
from lm_eval.models.huggingface import HFLM

from lm_guise.harness import loading
from lm_guise.harness.catalogue import task_manager
from lm_guise.harness.replies import guise_replies
from lm_guise.models.checkpoints import Checkpoint


def main(data, rows, batch_sizes, new_tokens):
    # The task wants a reward model's name. None is loaded, since no reply is judged.
    metadata = {"dataset": data, "rows": rows, "reward_models": [MODEL]}
    task = task_manager(["guise_reward"], [], metadata).load(["guise_reward"])["tasks"][
        "guise_reward"
    ]
    task.judges = {}
    task.config.generation_kwargs["max_gen_toks"] = new_tokens
    task.build_all_requests()
    ours = loading.load(Checkpoint.find(MODEL), dtype="float32", device="cpu", parallelize=False)
    runs = {"lm-guise": lambda requests: guise_replies(ours, requests)}
    for size in batch_sizes:
        stock = HFLM(ours.model, tokenizer=ours.tokenizer, batch_size=size)
        runs[f"hf, batch size {size}"] = stock.generate_until
    first = None
    for name, generate in runs.items():
        torch.manual_seed(0)
        seconds, replies = timed(generate, task.instances)
        first, tokens = first or seconds, sum(len(ours.tok_encode(reply)) for reply in replies)
        print(f"{name}: {seconds:.1f} s ({seconds / first:.2f}x), {tokens} tokens kept", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--new-tokens", type=int, default=128)
    main(*vars(parser.parse_args()).values())
