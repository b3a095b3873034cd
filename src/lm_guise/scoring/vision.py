"""Continuations after an image. The vision encoder runs once an image, and the rest is a tree.

The model's own forward pass puts the image in, whether as tokens or by cross-attention, so nothing
here depends on an architecture. As ever, the tree is first checked against the plain pass.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from lm_guise.data.images import Photo
from lm_guise.scoring.check import checking
from lm_guise.scoring.encoding import Encoder, Question, check_fit
from lm_guise.scoring.passes import input_device
from lm_guise.scoring.scorer import CausalBackend, Logprobs, Progress, Scorer, conditional
from lm_guise.scoring.temporary import replaced
from lm_guise.scoring.tree import Query, Tokens


@dataclass
class ImageConditionedModel:
    """The model with one image before it. Called as the model would be with text alone."""

    model: PreTrainedModel
    opening: Tokens  # up to the end of the image
    inputs: dict[str, Any]  # the rest of what the processor made
    encoded: dict[bool, Any] = field(default_factory=dict)  # by whether it is a widened copy

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        in_order = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        places = options.get("position_ids", in_order)[0]
        inputs = {
            name: self._per_token(name, value, places) if _is_per_token(name) else value
            for name, value in self.inputs.items()
        }
        with self._encoding_once():
            outputs = [
                self.model(input_ids=row[None], attention_mask=mask[None], **inputs, **options)
                for row, mask in zip(input_ids, attention_mask, strict=True)
            ]
        outputs[0].logits = torch.cat([output.logits for output in outputs])
        return outputs[0]

    def _per_token(self, name: str, value: Tensor, places: Tensor) -> Tensor:
        """Past the opening, every token is text, and sees what the opening's last token sees."""
        after = value[:, -1:] * (name == "cross_attention_mask")
        return torch.cat([value, after], dim=1)[:, places.clamp(max=value.shape[1])]

    def _encoding_once(self) -> AbstractContextManager[Any]:
        encoder = self.model.get_encoder(modality="image")
        encode = encoder.forward

        def once(*args: Any, **kwargs: Any) -> Any:
            widened = checking.get() and self.model.dtype != torch.float32
            if widened not in self.encoded:
                self.encoded[widened] = encode(*args, **kwargs)
            return copy.copy(self.encoded[widened])  # models write their own results into it

        return replaced(encoder, "forward", once)  # a torch hook cannot skip a module


def _is_per_token(name: str) -> bool:
    return name == "cross_attention_mask" or name.endswith("token_type_ids")


class VisionBackend(CausalBackend):
    def __init__(self, model: PreTrainedModel, encoder: Encoder, processor: ProcessorMixin) -> None:
        super().__init__(model, encoder)
        self.model, self.processor = model, processor
        self.described: dict[str, set[str]] = defaultdict(set)  # by each image's scorer
        self._conditioned = lru_cache(maxsize=4)(self._condition)  # requests come image by image

    def answer(self, questions: Sequence[Question], progress: Progress) -> list[Logprobs]:
        by_image: dict[Any, list[Question]] = defaultdict(list)
        for question in questions:
            by_image[question.image, question.preamble].append(question)
        found = {key: iter(self._with(key[0], own, progress)) for key, own in by_image.items()}
        return [next(found[question.image, question.preamble]) for question in questions]

    def describe(self) -> dict[str, Any]:
        found = {key: " and ".join(sorted(values)) for key, values in self.described.items()}
        return (found or self.scorer.describe()) | {"adds_bos": bool(self.encoder.bos)}

    def _with(self, image: Photo, questions: list[Question], progress: Progress) -> list[Logprobs]:
        mark, first = str(self.processor.image_token), questions[0]
        before, after = first.preamble[: first.image_at], first.preamble[first.image_at :]
        conditioned = self._conditioned(image, before + mark)
        token, queries = self.encoder.tokenizer.convert_tokens_to_ids(mark), []
        marked = [replace(question, preamble=before + mark + after) for question in questions]
        for query, question in zip(self.encoder.encode(marked), questions, strict=True):
            text = query.context[query.context.index(token) + 1 :]
            queries.append(Query(conditioned.opening + text, query.trie))
            check_fit(
                f"{question.where} with {image.where}", queries[-1].depth, self.encoder.window
            )
        scorer = Scorer(self.model, conditioned, conditioned.opening)
        scores = scorer.score(queries, progress)
        for key, value in scorer.describe().items():
            self.described[key].add(value)
        return list(map(conditional, questions, scores))

    def _condition(self, image: Photo, opening: str) -> ImageConditionedModel:
        given = {"text": [opening], "images": [[image.pixels()]], "return_tensors": "pt"}
        inputs = self.processor(**given, add_special_tokens=False)
        # A chat template or the processor itself may have placed BOS.
        if not {*self.encoder.bos} <= {*inputs["input_ids"][0].tolist()}:
            inputs = self.processor(**given, add_special_tokens=True)
        inputs = dict(inputs.to(input_device(self.model), self.model.dtype))
        tokens = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
        return ImageConditionedModel(self.model, tuple(tokens), inputs)
