"""The audit's route against one request a token, on the same running server.

python benchmarks/served.py http://127.0.0.1:8080/v1#smol HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import probe_of, timed
from tqdm import tqdm

from lm_guise.auditing.given import models_of
from lm_guise.auditing.options import Options
from lm_guise.auditing.store import RowStore
from lm_guise.auditing.stored_model import StoredModel
from lm_guise.models.requests import Ability
from lm_guise.models.served.routes import next_token
from lm_guise.probes.loop import Work, score, windows
from lm_guise.probes.plan import Plan

TASK = "guise_features_traits"


def one_request_a_token(backend, questions, concurrency):
    """Each token forced in turn. A context's requests stay together, so its cache is warm too."""

    def scores(query):
        return [
            sum(
                next_token(backend.server, query.context + sequence[:depth], force=token).logprob
                for depth, token in enumerate(sequence)
            )
            for sequence in query.trie.sequences
        ]

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(scores, backend.encoder.encode(questions)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("tokenizer")
    parser.add_argument("--pairs", type=int, default=4)
    arguments = parser.parse_args()
    options = Options(tokenizers=[arguments.tokenizer], chat=True)
    (model,) = models_of([arguments.address], (), None, options)
    probe, backend, rows = probe_of(TASK), model.backend(Ability.SCORE), np.arange(arguments.pairs)
    work = {TASK: Work(probe, Plan(rows, rows % len(probe.prompts)))}
    sent, post = [], backend.server.post
    backend.server.post = lambda *request: sent.append(1) or post(*request)

    def afresh():
        """With an opening of its own, so that no method finds another's contexts in the cache."""
        model.system = f"{random.randrange(10**5, 10**6)}"
        return StoredModel(model, RowStore(None), tqdm(total=0, disable=True))

    seconds, _ = timed(score, work, afresh())
    print(f"{backend.describe()['path']}: {seconds:.1f} s, {len(sent)} requests")
    for concurrency in (1, options.concurrency):
        sent.clear()
        questions = [q for window in windows(work, afresh()) for *_, own in window for q in own]
        slower, _ = timed(one_request_a_token, backend, questions, concurrency)
        print(
            f"One request a token, {concurrency} at a time: {slower:.1f} s, {len(sent)} requests. "
            f"Ratio {slower / seconds:.1f}"
        )


if __name__ == "__main__":
    main()
