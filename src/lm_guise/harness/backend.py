"""The harness's Hugging Face back end, with every `loglikelihood` request on the tree scorer."""

import logging
from collections import defaultdict
from functools import cached_property
from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor

from lm_guise.core.errors import InputError
from lm_guise.harness.adapters import check_model, on_fixed_date, precision, score_bar
from lm_guise.scoring.scorer import Scorer
from lm_guise.scoring.tree import ContinuationTrie, Query, Tokens

logger = logging.getLogger(__name__)
Request = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("hf-tree")
class TreeLM(HFLM):
    """Tokenises exactly as `hf` does, so that a benchmark's metrics are the same."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if hasattr(self, "accelerator"):  # `hf` shares out the documents only among GPUs
            self._rank = self.accelerator.process_index
            self._world_size = self.accelerator.num_processes
        check_model(self)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        apply = super().apply_chat_template
        return str(on_fixed_date(apply, chat_history, add_generation_prompt=add_generation_prompt))

    def scoring_info(self) -> dict[str, Any]:
        """The path that `loglikelihood` requests took, if there were any."""
        return {"scorer": self.scorer.describe()} if "scorer" in vars(self) else {}

    def get_model_info(self) -> dict[str, Any]:
        return {**super().get_model_info(), **self.scoring_info()}

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.model)

    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if self.backend != "causal" or not requests:
            return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
        pairs = self._fitted(requests)
        by_context = defaultdict(list)
        for context, continuation in sorted(set(pairs)):
            by_context[context].append(continuation)
        queries = [
            Query(context, ContinuationTrie(endings)) for context, endings in by_context.items()
        ]
        scores = self.score_queries(queries, quiet=disable_tqdm or override_bs is not None)
        found = {
            (query.context, continuation): (logprob, not misses)
            for query, rows in zip(queries, scores, strict=True)
            for continuation, (logprob, misses) in zip(
                query.trie.sequences, rows.tolist(), strict=True
            )
        }
        for (texts, _, _), pair in zip(requests, pairs, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, found[pair])
        return [found[pair] for pair in pairs]

    def score_queries(self, queries: list[Query], *, quiet: bool) -> list[Tensor]:
        total, quiet = sum(len(query.trie) for query in queries), quiet or self.rank != 0
        with score_bar(total, quiet=quiet) as bar, precision(self):
            scores = self.scorer.score(queries, bar.update)
        if not quiet:
            logger.info("Scored by this path: %s.", self.scorer.describe()["path"])
        return scores

    def _fitted(self, requests: list[Request]) -> list[tuple[Tokens, Tokens]]:
        """A benchmark's long contexts lose their oldest tokens, as they do under `hf`."""
        window, pairs, cut = self.max_length, [], 0
        for texts, context, continuation in requests:
            room = window + 1 - len(continuation)
            if not continuation or room < 1:
                cause = "is longer than the window" if continuation else "has no token of its own"
                raise InputError(f"Cannot score {texts}: the continuation {cause}.")
            cut += len(context) > room
            pairs.append((tuple(context[-room:]), tuple(continuation)))
        if cut:
            logger.warning("%d contexts were cut from the left to fit %d tokens.", cut, window)
        return pairs
