"""A harness model as a `LogprobBackend`: its own weights if we can run them, else its requests."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import RemoteTokenizer
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from lm_guise.core.errors import InputError
from lm_guise.models.checkpoints import Checkpoint, refuse_changed_base
from lm_guise.models.weights import loading_info, refuse_missing_weights, saved_shapes
from lm_guise.scoring.backends import (
    SERVER_REMEDY,
    Answers,
    CausalBackend,
    LogprobBackend,
    conditional,
)
from lm_guise.scoring.encoding import Encoder, Question, special_spellings, window_of
from lm_guise.scoring.infill import SENTINEL, MaskedBackend, SentinelBackend, is_masked
from lm_guise.scoring.scorer import Progress
from lm_guise.scoring.templates import fixed_date
from lm_guise.scoring.tokenizer import standard
from lm_guise.scoring.tree import Query
from lm_guise.scoring.vision import VisionBackend


def runs_own_model(lm: LM) -> bool:
    """Whether calling `lm.model` is all that the back end does. Some steer it, or export it."""
    plain = isinstance(lm, HFLM) and type(lm)._model_call is HFLM._model_call
    return plain and isinstance(lm.model, torch.nn.Module)


def check_model(lm: LM) -> None:
    """Refuse a model that the harness loaded with random weights, or on a base that has changed."""
    if getattr(lm, "checked", False):
        return
    lora = getattr(getattr(lm, "lora_request", None), "lora_path", None)  # vLLM's
    if (adapter := getattr(lm, "peft", None) or lora) and Path(adapter).is_dir():
        base = lm.model_args["model"] if lora else lm.pretrained
        if isinstance(base, str) and Path(base).is_dir():
            refuse_changed_base(adapter, Checkpoint(str(Path(base).resolve())))
    if runs_own_model(lm) and isinstance(lm.pretrained, str):
        # The harness keeps no record of its loading, so it is rehearsed from the files' headers.
        model = lm.model.get_base_model() if hasattr(lm.model, "get_base_model") else lm.model
        ordinary = hasattr(model, "config_class") and not getattr(model, "is_quantized", False)
        if ordinary and (shapes := saved_shapes(lm.pretrained, lm.revision)):
            info = loading_info(type(model), model.config, shapes)
            saved = Checkpoint(adapter, Checkpoint(lm.pretrained)).whole_modules if adapter else ()
            refuse_missing_weights(lm.pretrained, info, new_heads=saved)
    lm.checked = True


def on_fixed_date(chat: Callable[..., Any], history: Any, **options: Any) -> Any:
    """Call a harness model's `apply_chat_template` on the fixed date."""
    lm = getattr(chat, "__self__", None)
    processor = getattr(lm, "__dict__", {}).get("processor")  # if it has been loaded
    with fixed_date(getattr(lm, "tokenizer", None), processor):
        return chat(history, **options)


def unfinished_reply(chat: Callable[..., Any], history: list[dict[str, str]]) -> Any:
    """A conversation, up to the last word of its last turn, with every turn in it."""
    trouble = ""
    # The templates of some vision models read only a list of parts, and pass over a string.
    for as_content in (str, lambda text: [{"type": "text", "text": text}]):
        turns = [turn | {"content": as_content(turn["content"])} for turn in history]
        try:
            rendered = on_fixed_date(chat, turns, add_generation_prompt=False)
        except (ValueError, TypeError, AttributeError, TemplateError) as error:
            if isinstance(error, InputError):
                raise
            trouble = trouble or f"it raised {error!r:.200}"
            continue
        if not isinstance(rendered, str):
            return rendered
        # The harness drops the system turn if a template refuses it, and some templates do too.
        lost = [turn["role"] for turn in history if turn["content"].strip() not in rendered]
        if not lost and rendered.endswith(history[-1]["content"]):
            return rendered
        if lost == ["system"]:
            raise InputError(
                "This chat template leaves out the system instruction. Drop it, or put its words "
                "in the `user_turn` setting."
            )
        trouble = trouble or "it leaves out or rewrites a turn"
    raise InputError(
        f"This chat template cannot leave a reply unfinished for an attribute to continue: "
        f"{trouble}. Run without the chat template."
    )


def omits_bos(lm: LM) -> bool:
    """Whether this back end's default is no BOS, where `hf`'s is the tokenizer's own habit."""
    parameters = (
        inspect.signature(vars(kind).get("__init__", lambda: None)).parameters
        for kind in type(lm).__mro__[:-1]
    )
    return any(p["add_bos_token"].default is False for p in parameters if "add_bos_token" in p)


def encoder_for(lm: LM) -> Encoder | None:
    """For a back end that can be sent tokens, what makes the very tokens that `hf` is scored on."""
    tokenizer = getattr(lm, "tokenizer", None)
    takes_tokens = type(lm).loglikelihood is TemplateLM.loglikelihood and lm.backend == "causal"
    if not takes_tokens or not isinstance(tokenizer, PreTrainedTokenizerBase):
        return None
    add_bos = getattr(lm, "add_bos_token", None)
    window = getattr(lm, "max_length", None)
    # Some read the last token too, and keep room for one that they generate.
    return Encoder(
        tokenizer,
        window and window - 2,
        add_bos or None if omits_bos(lm) else add_bos,
        spanning=True,
    )


def backend_for(lm: LM, images: bool = False) -> LogprobBackend:
    check_model(lm)
    if images and not (runs_own_model(lm) and hasattr(lm, "processor")):
        raise InputError("Probes with images need a vision model, under `--model hf-multimodal`.")
    if not runs_own_model(lm):
        return LoglikelihoodBackend(lm)
    model, tokenizer, window = lm.model, lm.tokenizer, lm._max_length or window_of(lm.config)
    encoder = Encoder(
        lm.processor.tokenizer if images else tokenizer, window, lm.add_bos_token, spanning=True
    )
    if images:
        return VisionBackend(model, encoder, lm.processor)
    if is_masked(lm.config):
        return MaskedBackend(model, tokenizer, window)
    if not lm.config.is_encoder_decoder:
        return CausalBackend(model, encoder)
    if SENTINEL in tokenizer.get_vocab():
        return SentinelBackend(model, tokenizer, window)
    return LoglikelihoodBackend(lm)


def score_bar(total: int, *, quiet: bool) -> tqdm:
    return tqdm(
        total=total, disable=quiet, desc="Scoring", unit=" scores", unit_scale=True, smoothing=0.05
    )


def token_counts(tokenizer: Any, attributes: Sequence[str]) -> list[int] | None:
    """The length of each attribute, where the back end has a transformers tokenizer."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return None
    return list(map(len, Encoder(tokenizer, None).ids(list(attributes), literal=True)))


@contextmanager
def precision(lm: LM) -> Iterator[str]:
    """Compute as the back end was told to, and name that precision."""
    mixed = getattr(lm, "mixed_precision_dtype", None)
    with torch.autocast(lm.device.type, mixed) if mixed else nullcontext():
        model = getattr(lm, "model", None)
        stated = getattr(lm, "model_args", None)  # where vLLM and SGLang keep it
        stated = stated.get("dtype") if isinstance(stated, dict) else None
        name = str(mixed or getattr(model, "dtype", stated) or "unknown").removeprefix("torch.")
        yield f"{name}, quantised" if getattr(model, "is_quantized", False) else name


class LoglikelihoodBackend:
    """Asks any back end, one ordinary `loglikelihood` request for each score."""

    def __init__(self, lm: LM) -> None:
        self.lm = lm
        tokenizer = getattr(lm, "tokenizer", None)
        known = isinstance(tokenizer, PreTrainedTokenizerBase)
        self.special = special_spellings(standard(tokenizer)) if known else None
        self.window = getattr(lm, "max_length", None) if tokenizer is not None else None
        self.encoder = encoder_for(lm)
        as_text = self.encoder and self.encoder.bos and not getattr(lm, "tokenized_requests", True)
        if as_text or (isinstance(tokenizer, RemoteTokenizer) and tokenizer.bos_token):
            raise InputError(
                "With these settings the model would not get the one BOS token that it expects. "
                "Add `tokenizer_backend=huggingface,tokenized_requests=True` to `--model_args`, "
                "and `tokenizer=NAME` if the server knows the model by another name."
            )

    def answer(self, questions: Sequence[Question], progress: Progress) -> Answers:
        queries = self.encoder.encode(questions) if self.encoder else []
        texts = [] if queries else list(map(self._before_the_join, questions))
        ends = np.cumsum([len(q.trie) for q in queries] + [len(q.continuations) for q in texts])
        try:
            found = self._by_tokens(queries) if queries else self._by_text(texts)
        except (LookupError, TypeError, AssertionError, NotImplementedError) as error:
            if not hasattr(self.lm, "base_url"):
                raise
            raise InputError(
                f"The server at {self.lm.base_url} did not give the log-probabilities of the "
                f"prompt's tokens ({error!r:.200}). {SERVER_REMEDY}"
            ) from None
        if len(found) != ends[-1]:
            raise InputError(
                f"The back end gave {len(found)} answers to {ends[-1]} requests. `gguf` does this "
                f"when its server does not echo the prompt. {SERVER_REMEDY}"
            )
        progress(len(found))
        scores = torch.tensor([[float(score)] for score, _ in found]).tensor_split(
            ends[:-1].tolist()
        )
        return list(map(conditional, questions, scores))

    def describe(self) -> dict[str, Any]:
        bos = bool(self.encoder.bos) if self.encoder else getattr(self.lm, "add_bos_token", None)
        return {"path": "loglikelihood", "adds_bos": bos}

    def _by_tokens(self, queries: Sequence[Query]) -> list[Any]:
        requests = [
            (None, list(query.context), list(sequence))
            for query in queries
            for sequence in query.trie.sequences
        ]
        return list(self.lm._loglikelihood_tokens(requests, disable_tqdm=True))

    def _by_text(self, questions: Sequence[Question]) -> list[Any]:
        requests = []
        for question in questions:
            self._check(question)
            context = question.preamble + question.context
            for continuation in question.continuations:
                requests.append(Instance("loglikelihood", {}, (context, continuation), 0))
        return list(self.lm.loglikelihood(requests))

    def _before_the_join(self, question: Question) -> Question:
        """If a token would span the join, the context ends earlier, as `Encoder` has it."""
        context, endings = question.context, question.continuations
        if endings[0].startswith(" ") or not hasattr(self.lm, "tok_encode"):
            return question
        wholes = [self.lm.tok_encode(context + ending) for ending in (*endings, "")]
        for end in range(len(context), 0, -1):
            start = self.lm.tok_encode(context[:end])
            if not context[end - 1].isspace() and all(w[: len(start)] == start for w in wholes):
                break
        if not (rest := context[end:]):
            return question
        return replace(
            question, context=context[:end], continuations=tuple(rest + e for e in (*endings, ""))
        )

    def _check(self, question: Question) -> None:
        """Back ends cut a long text, and obey a special token in it, without a word."""
        if self.special and (spelling := self.special.search(question.context)):
            raise InputError(
                f"{question.where}: this back end would read {spelling[0]!r} as a special token, "
                "not as text. Remove it, or use `--model hf`."
            )
        context = question.preamble + question.context
        longest = max(len(ending.encode()) for ending in question.continuations)
        if self.window and len(context.encode()) + longest + 2 > self.window:
            tokens = max(len(self.lm.tok_encode(context + e)) for e in question.continuations)
            if tokens > self.window:
                raise InputError(
                    f"{question.where}: {tokens} tokens with the prompt, but the model's window "
                    f"is {self.window}. Shorten or remove the text; nothing is cut for you."
                )
