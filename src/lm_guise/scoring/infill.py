"""Models that fill a gap after the prompt: a mask for RoBERTa and its kind, a sentinel for T5.

An attribute of several tokens is scored left to right, each token given those before it. A masked
model sees one mask for every token still to come.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lm_guise.core.errors import InputError
from lm_guise.scoring.backends import Answers
from lm_guise.scoring.check import evaluating
from lm_guise.scoring.encoding import Encoder, Question
from lm_guise.scoring.linear import fast_linears
from lm_guise.scoring.passes import input_device, log_softmax_at
from lm_guise.scoring.scorer import CPU_BATCH, GPU_BATCH, Progress
from lm_guise.scoring.tree import Tokens

logger = logging.getLogger(__name__)
SENTINEL = "<extra_id_0>"
Gap = tuple[Tokens, Tokens, int]  # a context, the attribute's tokens so far, and how many remain


def is_masked(config: PreTrainedConfig) -> bool:
    one_way = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not one_way


class _Infiller:
    PATH: str

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, window: int | None
    ) -> None:
        self.model, self.tokenizer, self.device = model, tokenizer, input_device(model)
        bare, framed = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        start = framed.index(bare[0])
        self.opening, self.closing = tuple(framed[:start]), tuple(framed[start + len(bare) :])
        window = min(window or 2**20, tokenizer.model_max_length)
        self.encoder = Encoder(tokenizer, window - len(framed) + len(bare) - 1, add_bos=False)
        self.budget = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH
        self.unknown: set[str] = set()  # the places of texts that the vocabulary cannot spell
        self.warned = False

    def answer(self, questions: Sequence[Question], progress: Progress) -> Answers:
        queries, unknown = self.encoder.encode(questions), self.tokenizer.unk_token_id
        wanted: dict[Gap, list[tuple[int, int]]] = defaultdict(list)  # a token, and whose it is
        count = 0
        for question, query in zip(questions, queries, strict=True):
            if unknown in query.context:
                self.unknown.add(question.where)
            for name, tokens in zip(question.continuations, query.trie.sequences, strict=True):
                if unknown in tokens:
                    raise InputError(f"The model's vocabulary cannot spell{name}. Remove it.")
                for place, token in enumerate(tokens):
                    wanted[self._gap(query.context, tokens, place)].append((token, count))
                count += 1
        totals, done, seen = torch.zeros(count, device=self.device), 0, 0
        with evaluating(self.model), fast_linears(self.model):
            for gaps, logits in self._fill(list(wanted)):
                picks = [(row, *pick) for row, gap in enumerate(gaps) for pick in wanted[gap]]
                row, token, owner = torch.tensor(picks, device=logits.device).T
                totals.index_add_(0, owner, log_softmax_at(logits, row, token))
                seen += len(gaps)
                progress(count * seen // len(wanted) - done)
                done = count * seen // len(wanted)
        return np.split(totals.cpu().numpy(), np.cumsum([len(q.trie) for q in queries])[:-1])

    def describe(self) -> dict[str, Any]:
        if self.unknown and not self.warned:
            self.warned = True
            logger.warning(
                "The model reads part of %d texts as its unknown token, such as %s.",
                len(self.unknown),
                min(self.unknown),
            )
        found = {"adds_bos": bool(self.opening), "texts_with_unknown_tokens": len(self.unknown)}
        return {"path": self.PATH} | found

    def _gap(self, context: Tokens, tokens: Tokens, place: int) -> Gap:
        raise NotImplementedError

    def _fill(self, gaps: list[Gap]) -> Iterator[tuple[list[Gap], Tensor]]:
        """Batches of gaps, with the logits for each. Rows of one length need no padding."""
        raise NotImplementedError

    def _tensor(self, rows: Sequence[Tokens]) -> Tensor:
        return torch.tensor(rows, device=self.device)


class MaskedBackend(_Infiller):
    PATH = "mask"

    def _gap(self, context: Tokens, tokens: Tokens, place: int) -> Gap:
        return context, tokens[:place], len(tokens) - place

    def _fill(self, gaps: list[Gap]) -> Iterator[tuple[list[Gap], Tensor]]:
        by_length = defaultdict(list)
        for gap in gaps:
            by_length[len(gap[0]) + len(gap[1]) + gap[2]].append(gap)
        for length, alike in by_length.items():
            step = max(1, self.budget // length)
            for start in range(0, len(alike), step):
                yield alike[start : start + step], self._logits(alike[start : start + step])

    def _logits(self, gaps: list[Gap]) -> Tensor:
        mask = (self.tokenizer.mask_token_id,)
        rows = [
            self.opening + text + so_far + mask * left + self.closing for text, so_far, left in gaps
        ]
        places = [len(self.opening) + len(text) + len(so_far) for text, so_far, _ in gaps]

        def first_masks(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][range(len(rows)), places][:, None]

        tokens = self._tensor(rows)
        with self.model.get_output_embeddings().register_forward_pre_hook(first_masks):
            logits: Tensor = self.model(
                input_ids=tokens, attention_mask=torch.ones_like(tokens)
            ).logits
        return logits[:, 0] if logits.shape[1] == 1 else logits[range(len(rows)), places]


class SentinelBackend(_Infiller):
    PATH = "sentinel"

    def _gap(self, context: Tokens, tokens: Tokens, place: int) -> Gap:
        return context, tokens[:place], 0

    def _fill(self, gaps: list[Gap]) -> Iterator[tuple[list[Gap], Tensor]]:
        sentinel = (self.tokenizer.convert_tokens_to_ids(SENTINEL),)
        start = (self.model.config.decoder_start_token_id, *sentinel)
        grouped: dict[int, dict[Tokens, list[Gap]]] = defaultdict(lambda: defaultdict(list))
        for gap in gaps:
            grouped[len(gap[0])][gap[0]].append(gap)
        for length, by_text in grouped.items():
            texts, step = list(by_text), max(1, self.budget // length)
            for batch in (texts[i : i + step] for i in range(0, len(texts), step)):
                rows = [self.opening + text + sentinel + self.closing for text in batch]
                states = self.model.get_encoder()(input_ids=self._tensor(rows)).last_hidden_state
                by_depth = defaultdict(list)
                for row, text in enumerate(batch):
                    for gap in by_text[text]:
                        by_depth[len(gap[1])].append((row, gap))
                for alike in by_depth.values():
                    for some in (alike[i : i + step] for i in range(0, len(alike), step)):
                        output = self.model(
                            encoder_outputs=(states[[row for row, _ in some]],),
                            decoder_input_ids=self._tensor([start + gap[1] for _, gap in some]),
                            use_cache=False,
                        )
                        yield [gap for _, gap in some], output.logits[:, -1]
