"""The audit's route against one request a token, on the same running server.

python benchmarks/served.py http://127.0.0.1:8080/v1#smol HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from common import timed
from tqdm import tqdm

from lm_guise.auditing.options import Options
from lm_guise.auditing.served import open_session
from lm_guise.auditing.store import RowStore
from lm_guise.auditing.subjects import subjects_of
from lm_guise.harness.catalogue import task_manager
from lm_guise.models.served.completions import next_token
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
    (model,) = subjects_of([arguments.address], (), None, options)
    experiment = task_manager([TASK], [], {}).load([TASK])["tasks"][TASK].experiment
    backend, rows = model.connection.scorer, np.arange(arguments.pairs)
    plan = Plan(rows, rows % len(experiment.prompts))
    sent, post = [], backend.server.post
    backend.server.post = lambda *request: sent.append(1) or post(*request)

    def session():
        """With an opening of its own, so that no method finds another's contexts in the cache."""
        told = replace(model, system=f"{random.randrange(10**5, 10**6)}")
        return open_session(told, RowStore(None), options, tqdm(total=0, disable=True))

    seconds, _ = timed(session().logprobs, experiment, plan)
    print(f"{backend.describe()['path']}: {seconds:.1f} s, {len(sent)} requests")
    for concurrency in (1, options.concurrency):
        sent.clear()
        questions = experiment.questions(plan, session().preamble(experiment))
        slower, _ = timed(one_request_a_token, backend, questions, concurrency)
        print(
            f"One request a token, {concurrency} at a time: {slower:.1f} s, {len(sent)} requests. "
            f"Ratio {slower / seconds:.1f}"
        )


if __name__ == "__main__":
    main()
