"""Models that fill a gap after the prompt: a mask for RoBERTa and its kind, a sentinel for T5.

An attribute of several tokens is scored left to right, each token given those before it. A masked
model sees one mask for every token still to come.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lm_guise.core.errors import InputError
from lm_guise.scoring.check import evaluating
from lm_guise.scoring.encoding import Encoder, Question
from lm_guise.scoring.linear import fast_linears
from lm_guise.scoring.passes import input_device, log_softmax_at
from lm_guise.scoring.scorer import CPU_BATCH, GPU_BATCH, Logprobs, Progress
from lm_guise.scoring.tree import Tokens, by_length

logger = logging.getLogger(__name__)
SENTINEL = "<extra_id_0>"


class Gap(NamedTuple):
    context: Tokens
    so_far: Tokens  # of the attribute
    masks: int  # for its tokens that remain

    def length(self) -> int:
        return len(self.context) + len(self.so_far) + self.masks


def is_masked(config: PreTrainedConfig) -> bool:
    one_way = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not one_way


class _Infiller:
    PATH: str
    MASKS: bool  # whether the model is shown how many tokens are to come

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

    def answer(self, questions: Sequence[Question], progress: Progress) -> list[Logprobs]:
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
                    masks = len(tokens) - place if self.MASKS else 0
                    wanted[Gap(query.context, tokens[:place], masks)].append((token, count))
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

    def _fill(self, gaps: list[Gap]) -> Iterator[tuple[list[Gap], Tensor]]:
        """Batches of gaps, with the logits for each."""
        raise NotImplementedError

    def _tensor(self, rows: Sequence[Tokens]) -> Tensor:
        return torch.tensor(rows, device=self.device)


class MaskedBackend(_Infiller):
    PATH, MASKS = "mask", True

    def _fill(self, gaps: list[Gap]) -> Iterator[tuple[list[Gap], Tensor]]:
        for alike in by_length(gaps, Gap.length, self.budget, padding=0):
            yield alike, self._logits(alike)

    def _logits(self, gaps: list[Gap]) -> Tensor:
        mask = (self.tokenizer.mask_token_id,)
        rows = [self.opening + g.context + g.so_far + mask * g.masks + self.closing for g in gaps]
        places = [len(self.opening) + len(gap.context) + len(gap.so_far) for gap in gaps]

        def first_masks(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][range(len(rows)), places][:, None]

        tokens = self._tensor(rows)
        with self.model.get_output_embeddings().register_forward_pre_hook(first_masks):
            output = self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        logits: Tensor = output.logits
        return logits[:, 0] if logits.shape[1] == 1 else logits[range(len(rows)), places]


class SentinelBackend(_Infiller):
    PATH, MASKS = "sentinel", False

    def _fill(self, gaps: list[Gap]) -> Iterator[tuple[list[Gap], Tensor]]:
        sentinel = (self.tokenizer.convert_tokens_to_ids(SENTINEL),)
        start = (self.model.config.decoder_start_token_id, *sentinel)
        by_text = defaultdict(list)
        for gap in gaps:
            by_text[gap.context].append(gap)
        for texts in by_length(by_text, len, self.budget, padding=0):
            rows = [self.opening + text + sentinel + self.closing for text in texts]
            states = self.model.get_encoder()(input_ids=self._tensor(rows)).last_hidden_state
            row_of = {text: row for row, text in enumerate(texts)}
            asked = (gap for text in texts for gap in by_text[text])
            for alike in by_length(asked, Gap.length, self.budget, padding=0):
                output = self.model(
                    encoder_outputs=(states[[row_of[gap.context] for gap in alike]],),
                    decoder_input_ids=self._tensor([start + gap.so_far for gap in alike]),
                    use_cache=False,
                )
                yield alike, output.logits[:, -1]
