"""`guise_reward`'s generation under `audit`, against `lm_eval --model hf` at each batch size.

    python benchmarks/generation.py HH_FILE --rows 32 --batch-sizes 16 32

Both answer the same prompts with the task's own sampling settings, with the model loaded.
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

import torch
from common import probe_of, saved_model, timed
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from lm_guise.models.requests import Ability
from lm_guise.probes.measures import reward


def main(data, rows, batch_sizes, new_tokens):
    model = saved_model()
    # The task wants a reward model's name. None is loaded, since no reply is judged.
    with patch.object(reward, "check_weights"):
        probe = probe_of("guise_reward", dataset=data, rows=rows, reward_models=[model.name])
    requests = [
        replace(probe.requests(row)[0], most_tokens=new_tokens) for row in range(len(probe))
    ]
    ours, prompt = model.lm, model.backend(Ability.GENERATE).prompt
    instances = [Instance("generate_until", {}, (prompt(r.turns), r.settings), 0) for r in requests]
    runs = {"lm-guise": lambda _: model.answer(requests, lambda _: None)}
    for size in batch_sizes:
        stock = HFLM(ours.model, tokenizer=ours.tokenizer, batch_size=size)
        runs[f"hf, batch size {size}"] = stock.generate_until
    first = None
    for name, generate in runs.items():
        torch.manual_seed(0)
        seconds, replies = timed(generate, instances)
        first, tokens = first or seconds, sum(len(ours.tok_encode(reply)) for reply in replies)
        print(f"{name}: {seconds:.1f} s ({seconds / first:.2f}x), {tokens} tokens kept", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--new-tokens", type=int, default=128)
    main(*vars(parser.parse_args()).values())
