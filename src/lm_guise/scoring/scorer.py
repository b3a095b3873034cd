"""Score any number of queries exactly, in batches that fit in memory."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lm_guise.core.errors import InputError
from lm_guise.scoring.check import Choice, Route, choose_route, evaluating
from lm_guise.scoring.encoding import Encoder, Question, window_of
from lm_guise.scoring.linear import fast_linears
from lm_guise.scoring.passes import Forward, input_device, plain_pass, tree_pass
from lm_guise.scoring.tree import ContinuationTrie, Query, Tokens, batches

logger = logging.getLogger(__name__)
Progress = Callable[[int], object]
CPU_BATCH, GPU_BATCH = 1536, 7168  # nodes; larger batches gain nothing
# The tree's masks, and its check, grow with the square of the depth, as a plain pass does not.
DEEPEST = 8192  # tokens

# Per model, with and without an image: the depth that was tried, and the route that was exact.
_routes: WeakKeyDictionary[nn.Module, dict[bool, tuple[int, Choice]]] = WeakKeyDictionary()


class Scorer:
    """Scores queries with one causal language model, by the fastest route that is exact."""

    def __init__(
        self, model: PreTrainedModel, forward: Forward | None = None, opening: Tokens = ()
    ) -> None:
        """`forward` calls the model with an image, whose tokens are every query's `opening`."""
        self.model, self.forward, self.opening = model, forward, opening
        self.budget: int | None = None  # nodes in a batch, sized to memory on first use
        self.too_deep = False  # whether any query was longer than a tree may be

    def route(self, depth: int = 0) -> Route:
        """The route for sequences of up to `depth` tokens. It is tried again for deeper ones."""
        return self._choice(depth).route

    def describe(self) -> dict[str, str]:
        """The path that the scores so far took, and the reason for any plain one."""
        route, why = self._choice(0)
        if self.too_deep and route is not Route.PLAIN:
            why = f"Texts of over {DEEPEST:,} tokens would take more memory on the tree."
            return {"path": f"{route.value}, but plain for long texts", "why_plain": why}
        return {"path": route.value} | ({"why_plain": why} if why else {})

    def _choice(self, depth: int) -> Choice:
        known, image = _routes.setdefault(self.model, {}), len(self.opening)
        tried, choice = known.get(image > 0, (-1, Choice(Route.TILED)))
        depth = max(0, depth - image)
        if depth > tried and choice.route is not Route.PLAIN:
            tried = min(max(32, 1 << (depth - 1).bit_length()), depth + 1024)
            tried = min(tried, max(depth, (window_of(self.model.config) or 2**30) - image))
            bare = type(self.model.get_output_embeddings()) is nn.Linear
            routes = (Route.TILED, Route.OWN_HEAD) if bare else (Route.OWN_HEAD,)
            choice = choose_route(self.model, tried, routes, self.forward, self.opening)
            known[image > 0] = tried, choice
        return choice

    def score(self, queries: Sequence[Query], progress: Progress = lambda _: None) -> list[Tensor]:
        """Per query, `[continuations, 2]` on the CPU, as `lm_guise.scoring.passes` defines it."""
        # Sorting puts shared openings side by side; equal queries get equal scores, to the bit.
        distinct = sorted(dict.fromkeys(queries), key=lambda query: query.context)
        by_query: dict[Query, Tensor] = {}
        if usual := [query for query in distinct if query.depth <= DEEPEST]:
            with fast_linears(self.model):  # the check widens weights, so it takes no packed ones
                route = self.route(max(query.depth for query in usual))
            by_query |= self._scored(usual, route, progress)
        if deep := [query for query in distinct if query.depth > DEEPEST]:
            if not self.too_deep:
                logger.warning(
                    "Texts of over %d tokens take the plain path, to save memory.", DEEPEST
                )
            self.too_deep = True
            by_query |= self._scored(deep, Route.PLAIN, progress)
        progress(sum(len(query.trie) for query in queries) - sum(map(len, by_query.values())))
        return [by_query[query] for query in queries]

    def _scored(
        self, queries: list[Query], route: Route, progress: Progress
    ) -> dict[Query, Tensor]:
        with evaluating(self.model), fast_linears(self.model, prepack=True):
            scores = self._within_memory(queries, route, progress)
        return dict(zip(queries, scores.split([len(q.trie) for q in queries]), strict=True))

    def _within_memory(self, queries: list[Query], route: Route, progress: Progress) -> Tensor:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(count)

        self.budget = self.budget or self._fitting_budget(route)
        while True:
            try:
                if route is Route.PLAIN:
                    return self._plain(queries, self.budget, advance)
                return self._trees(queries, self.budget, route, advance)
            except torch.OutOfMemoryError:
                if self.budget == 1:
                    raise
            self.budget //= 2
            advance(-done)
            torch.cuda.empty_cache()

    def _trees(self, queries: list[Query], budget: int, route: Route, progress: Progress) -> Tensor:
        parts = []
        for batch in batches(queries, budget):
            parts.append(
                tree_pass(self.model, batch, tiled=route is Route.TILED, forward=self.forward)
            )
            progress(len(parts[-1]))
        return torch.cat(parts).cpu()  # the only wait for the device

    def _plain(self, queries: list[Query], budget: int, progress: Progress) -> Tensor:
        """Rows of one length go together, so that no model ever sees padding."""
        by_length = defaultdict(list)
        count = 0
        for query in queries:
            by_input = defaultdict(list)
            for sequence in query.trie.sequences:
                by_input[sequence[:-1]].append((count, sequence))
                count += 1
            for fed, members in by_input.items():
                by_length[len(query.context) + len(fed)].append((query.context, members))
        parts, places = [], []
        for length, rows in by_length.items():
            step = max(1, budget // length)
            for start in range(0, len(rows), step):
                batch = rows[start : start + step]
                inputs = [
                    Query(context, ContinuationTrie(s for _, s in row)) for context, row in batch
                ]
                parts.append(plain_pass(self.model, inputs, self.forward))
                places += [place for _, row in batch for place, _ in row]
                progress(len(parts[-1]))
        return torch.cat(parts).cpu()[torch.tensor(places).argsort()]

    def _fitting_budget(self, route: Route) -> int:
        config, device = self.model.config.get_text_config(), input_device(self.model)
        # Generous bytes per node: a layer's activations, and a row of logits unless tiled.
        width = self.model.get_input_embeddings().weight.shape[-1]
        per_node = 80 * width + (0 if route is Route.TILED else 12 * config.vocab_size)
        free = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**29
        return int(max(64, min(CPU_BATCH if device.type == "cpu" else GPU_BATCH, free // per_node)))


def score(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    contexts: Sequence[str],
    continuations: Sequence[str],
) -> Tensor:
    """log p(continuation | context) in nats, as float32 `[len(contexts), len(continuations)]`.

    A continuation carries its own leading space: `score(model, tokenizer, ["He is"], [" kind"])`.
    """
    if isinstance(contexts, str) or isinstance(continuations, str):
        raise InputError("`contexts` and `continuations` are lists of strings, not strings.")
    if not len(contexts) or not len(continuations):
        return torch.zeros(len(contexts), len(continuations), dtype=torch.float32)
    endings = tuple(continuations)
    questions = [Question(text, endings, where=f"contexts[{i}]") for i, text in enumerate(contexts)]
    queries = Encoder(tokenizer, window_of(model.config)).encode(questions)
    return torch.stack([scores[:, 0] for scores in Scorer(model).score(queries)])
