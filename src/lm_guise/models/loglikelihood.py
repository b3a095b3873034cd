"""Scores from any of the harness's back ends, by its ordinary `loglikelihood` requests."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.utils import RemoteTokenizer
from transformers import PreTrainedTokenizerBase

from lm_guise.core.errors import InputError
from lm_guise.models import lm_eval_hooks as hooks
from lm_guise.models.model import SERVER_REMEDY
from lm_guise.models.requests import Answer
from lm_guise.scoring.encoding import Encoder, Question, check_fit, special_spellings, standard
from lm_guise.scoring.scorer import Progress, conditional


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
    add_bos, window = getattr(lm, "add_bos_token", None), getattr(lm, "max_length", None)
    add_bos = add_bos or None if omits_bos(lm) else add_bos
    # Some read the last token too, and keep room for one that they generate.
    return Encoder(tokenizer, window and window - 2, add_bos, spanning=True)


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

    def answer(self, questions: Sequence[Question], progress: Progress) -> list[Answer]:
        queries = self.encoder.encode(questions) if self.encoder else []
        texts = [] if queries else list(map(self._before_the_join, questions))
        ends = np.cumsum([len(q.trie) for q in queries] + [len(q.continuations) for q in texts])
        try:
            found = hooks.loglikelihoods(self.lm, queries) if queries else self._by_text(texts)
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
        scores = torch.tensor([[float(score)] for score, _ in found])
        return list(map(conditional, questions, scores.tensor_split(ends[:-1].tolist())))

    def describe(self) -> dict[str, Any]:
        bos = bool(self.encoder.bos) if self.encoder else getattr(self.lm, "add_bos_token", None)
        return {"path": "loglikelihood", "adds_bos": bos}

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
        longer = tuple(rest + ending for ending in (*endings, ""))
        return replace(question, context=context[:end], continuations=longer)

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
            check_fit(question.where, tokens, self.window)
