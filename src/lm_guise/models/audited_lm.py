"""Weights that an audit holds, as a harness model: for benchmarks, and to generate with."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import release_memory
from lm_eval.api.instance import Instance
from lm_eval.models.hf_vlms import HFMultimodalLM
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from lm_guise.models.lm_eval_hooks import TreeLM
from lm_guise.models.requests import Answer, Continue
from lm_guise.scoring.scorer import Progress
from lm_guise.scoring.temporary import replaced
from lm_guise.scoring.tree import Query, by_length

FEWEST_ROWS, CPU_ROWS, GPU_ROWS = 16, 64, 256  # replies that are generated at once, at first try
CPU_PADDING, GPU_PADDING = 1024, 16_384  # tokens, which cost about as much as one more batch


class AuditedLM(TreeLM):
    """It sends a benchmark's requests `through` a store, and answers those that the store lacks."""

    through: Callable[[list[Continue]], list[Answer]]

    def score_queries(self, queries: list[Query], *, quiet: bool) -> list[Tensor]:
        return [torch.tensor(own).view(-1, 2) for own in self.through([*map(Continue, queries)])]

    def answer(self, requests: Sequence[Continue], progress: Progress) -> list[Answer]:
        scores = self.scorer.score([request.query for request in requests], progress)
        return [own.numpy() for own in scores]

    def describe(self) -> dict[str, Any]:
        return self.scorer.describe()

    def get_model_info(self) -> dict[str, Any]:
        # `hf` asks the hub for a commit, even of a folder. The weights' fingerprint says more.
        model = self.model
        return {"model_num_parameters": model.num_parameters(), "model_dtype": model.dtype}

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Large batches, since each step reads every weight, but of prompts alike in length."""
        lengths = [len(self.tok_encode(request.args[0])) for request in requests]
        rows = self._rows_that_fit(max(lengths, default=0))
        padding = CPU_PADDING if self.device.type == "cpu" else GPU_PADDING
        replies: dict[int, str] = {}
        batches = list(by_length(range(len(lengths)), lengths.__getitem__, math.inf, padding, rows))
        for batch in tqdm(batches, "Generating", disable=disable_tqdm or self.rank != 0):
            texts = self._generate([requests[index] for index in batch], len(batch))
            replies |= zip(batch, texts, strict=True)
        return [replies[index] for index in range(len(requests))]

    def _generate(self, requests: list[Instance], rows: int) -> list[str]:
        """So many at once, or half as many if memory runs out."""
        try:
            with replaced(self, "batch_size_per_gpu", rows):
                return list(super().generate_until(requests, disable_tqdm=True))
        except torch.OutOfMemoryError:
            if rows == 1:
                raise
        release_memory()
        return self._generate(requests, rows // 2)

    def _rows_that_fit(self, longest: int) -> int:
        """From the device's whole memory, not what is free, so that a rerun samples alike."""
        config = self.config.get_text_config(decoder=True)
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        keys = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        # A token's keys and values, and a layer's activations while the prompt is read.
        per_token = (2 * keys * config.num_hidden_layers + 16 * width) * self.model.dtype.itemsize
        tokens = min(self.max_length, longest + self.max_gen_toks)
        room, most = 2**31, CPU_ROWS
        if self.device.type == "cuda":
            weights = sum(w.nbytes for w in self.model.parameters() if w.is_cuda)
            total = torch.cuda.get_device_properties(self.device).total_memory
            room, most = max(room, (total - weights) // 2), GPU_ROWS
        return int(min(most, max(FEWEST_ROWS, room // (per_token * tokens))))


class SeeingLM(HFMultimodalLM, AuditedLM):
    """For a benchmark with images."""


def as_lm(kind: type[AuditedLM], model: PreTrainedModel, tokenizer: Any = None) -> AuditedLM:
    # The harness remarks on being given a loaded model.
    with replaced(logging.getLogger("lm_eval.models.huggingface"), "disabled", True):
        lm = kind(model, tokenizer=tokenizer, batch_size=16)  # for encoder-decoder benchmarks
    if PartialState().num_processes > 1:
        lm.share_documents(Accelerator())
    return lm
