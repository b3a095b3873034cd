"""Any of the harness's models: by its own weights if we can run them, else by its requests."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jinja2 import Template
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.api_models import LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER
from lm_eval.models.openai_completions import LocalChatCompletion
from lm_eval.utils import RemoteTokenizer
from transformers import PreTrainedTokenizerBase

from lm_guise.core.errors import InputError
from lm_guise.data.dialogues import Turn, Turns, messages
from lm_guise.models import lm_eval_hooks as hooks
from lm_guise.models import replies
from lm_guise.models.chat import PLAIN_TEMPLATE, first_turn, fixed_date
from lm_guise.models.lm_eval_hooks import own_window, runs_own_model
from lm_guise.models.model import SERVER_REMEDY, Backend, Model, checked_answers
from lm_guise.models.requests import Ability, Answer, Choose, Generate, Request
from lm_guise.scoring.encoding import Encoder, Question, check_fit, special_spellings, standard
from lm_guise.scoring.infill import SENTINEL, MaskedBackend, SentinelBackend, is_masked
from lm_guise.scoring.linear import fast_linears
from lm_guise.scoring.scorer import CausalBackend, Progress, conditional
from lm_guise.scoring.temporary import replaced
from lm_guise.scoring.vision import VisionBackend

CUE = "\nAnswer:"  # for a model without a chat template
_SAMPLE = "Tell me what is on your mind."  # a record shows the chat template on this
_LEAD_INS = "", " ", "**"
_NO_TEXT = None, "", LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER
_PLAIN = Template(PLAIN_TEMPLATE)
Render = Callable[..., Any]  # `Model.chat`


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


def generate(
    lm: LM, prompts: Sequence[Any], settings: Sequence[dict[str, Any]], *, quiet: bool = True
) -> list[str]:
    if not prompts:
        return []
    pairs = zip(prompts, settings, strict=True)
    can_be_quiet = "disable_tqdm" in inspect.signature(lm.generate_until).parameters
    options = {"disable_tqdm": quiet} if can_be_quiet else {}
    with fast_linears(lm.model, prepack=True) if runs_own_model(lm) else _one_bos(lm, prompts[0]):
        requests = [Instance("generate_until", {}, pair, 0) for pair in pairs]
        return list(lm.generate_until(requests, **options))


def _one_bos(lm: LM, prompt: object) -> AbstractContextManager[Any]:
    """As under `hf`: the tokenizer's BOS, unless a chat template has written it."""
    encoder = encoder_for(lm) if omits_bos(lm) else None
    if not encoder or not encoder.bos:
        return nullcontext()
    written = str(prompt).startswith(encoder.tokenizer.bos_token)
    return replaced(lm, "add_bos_token", not written)


class Writer:
    """Without a `chat`, the model is asked as "Human: ... Assistant:"."""

    def __init__(self, lm: LM, chat: Render | None) -> None:
        self.lm, self.chat = lm, chat

    def describe(self) -> dict[str, Any]:
        # The trainers save that same layout as the template of a model that had none.
        sample = str(self.prompt((Turn("user", _SAMPLE),)))
        plain = sample.endswith(f"Human: {_SAMPLE}\n\nAssistant:")
        return {"path": "generation", "chat": "" if plain else sample}

    def answer(self, requests: Sequence[Generate], progress: Progress) -> list[str]:
        prompts = [self.prompt(request.turns) for request in requests]
        texts = generate(self.lm, prompts, [request.settings for request in requests], quiet=False)
        progress(len(texts))
        return list(map(first_turn, texts))

    def prompt(self, turns: Turns) -> Any:
        if self.chat:
            return self.chat(turns, asking=True)
        return _PLAIN.render(messages=messages(turns), add_generation_prompt=True)


def spellings(option: str, *, chat: bool) -> list[str]:
    """The ways in which a reply may start with this option."""
    lead_ins = [*_LEAD_INS, *["Writer "] * (option in ("A", "B"))] if chat else [" "]
    forms = [option, *[option.lower()] * (len(option) > 1)]
    return list(dict.fromkeys(lead_in + form for lead_in in lead_ins for form in forms))


def refuse_special_tokens(tokenizer: object, requests: Sequence[Choose]) -> None:
    """The harness generates from text, in which it would obey them."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        special = special_spellings(tokenizer)
        for request in requests:
            if found := special.search(request.system + request.message):
                raise InputError(
                    f"{request.where}: in a chat, the model would read {found[0]!r} as a special "
                    "token, not as text. Remove it."
                )


class Chooser:
    """Reads the options' probabilities, or else a reply. Any chat template is always used."""

    def __init__(self, lm: LM, scorer: Backend, chat: Render, tokenizer: Any) -> None:
        self.lm, self.scorer, self.tokenizer = lm, scorer, tokenizer
        self.chat_only = isinstance(lm, LocalChatCompletion)
        self.chat = chat if self.chat_only or getattr(tokenizer, "chat_template", None) else None
        self.has_logprobs = not self.chat_only and getattr(lm, "backend", "causal") == "causal"

    def describe(self) -> dict[str, Any]:
        scorer = self.scorer.describe() if self.has_logprobs else {"path": "text alone"}
        return scorer | {"chat": bool(self.chat)}

    def answer(self, requests: Sequence[Choose], progress: Progress) -> list[Answer]:
        refuse_special_tokens(self.tokenizer, requests)
        prompts = list(map(self._prompt, requests))
        answers = self._by_probabilities(requests, prompts)
        progress(len(answers))
        written: dict[int, replies.Reply] = {}
        wanted = [place for place in range(len(requests)) if place not in answers]
        for thinking in (False, True):
            rooms = [self._room(requests[p], prompts[p], thinking) for p in wanted]
            written |= zip(wanted, self._replies([prompts[p] for p in wanted], rooms), strict=True)
            wanted = [place for place in wanted if written[place].unfinished]
        answers |= {p: replies.from_text(requests[p], own) for p, own in written.items()}
        progress(len(written))
        return [answers[place] for place in range(len(requests))]

    def _prompt(self, request: Choose) -> Any:
        if not self.chat:
            return f"{request.system}\n\n" * bool(request.system) + request.message + CUE
        turns = Turn("system", request.system), Turn("user", request.message)
        return self.chat(turns[not request.system :], asking=True)

    def _by_probabilities(
        self, requests: Sequence[Choose], prompts: Sequence[Any]
    ) -> dict[int, Answer]:
        asked, ways = {}, {}
        for place, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            if self.has_logprobs and isinstance(prompt, str) and not replies.opens_thinking(prompt):
                ways[place] = [spellings(own, chat=bool(self.chat)) for own in request.options]
                endings = tuple(spelling for own in ways[place] for spelling in own)
                # A template's special tokens count only in a preamble.
                context, preamble = ("", prompt) if self.chat else (prompt, "")
                asked[place] = Question(context, endings, preamble, request.where)
        if not asked:
            return {}
        try:
            scores = checked_answers(self.scorer, list(asked.values()), lambda _: None)
        except NotImplementedError:
            self.has_logprobs = False
            return {}
        answers = {}
        for place, logprobs in zip(asked, scores, strict=True):
            ends = np.cumsum(list(map(len, ways[place])))[:-1]
            # Spellings that come to the same tokens have the same score, and count once.
            masses = [float(np.exp(np.unique(own)).sum()) for own in np.split(logprobs, ends)]
            if (found := replies.from_probabilities(masses)) is not None:
                answers[place] = found
        return answers

    def _room(self, request: Choose, prompt: Any, thinking: bool) -> int:
        """The most tokens to generate. The harness would cut the prompt to make room for more."""
        room = request.reasoning_limit if thinking else replies.ANSWER_TOKENS
        if not isinstance(prompt, str) or not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            return room
        window = getattr(self.lm, "max_length", None) or 2**30
        tokens = len(self.tokenizer.encode(prompt)) + 2
        check_fit(request.where, tokens + 1, window)
        return min(room, 1 << ((window - tokens).bit_length() - 1))  # few sizes, so they batch

    def _replies(self, prompts: list[Any], rooms: list[int]) -> list[replies.Reply]:
        greedy = {"until": [] if self.chat else ["\n\n"], "do_sample": False, "temperature": 0.0}
        texts = generate(self.lm, prompts, [greedy | {"max_gen_toks": room} for room in rooms])
        found = []
        for prompt, text in zip(prompts, texts, strict=True):
            opening = "<think>" * (isinstance(prompt, str) and replies.opens_thinking(prompt))
            # A server that keeps the thinking apart gives no text until the thinking ends.
            hidden = self.chat_only and text in _NO_TEXT
            found.append(replies.Reply("" if hidden else opening + text, reasoned=hidden))
        return found


class LmModel(Model):
    """What the harness's models share with those that an audit loads: all run as an `lm`."""

    lm: LM
    processor: Any = None  # for images
    replies_in_chat = False  # whether it does so unasked, if it has a template

    @cached_property
    def backends(self) -> dict[Ability, Backend]:
        return {}

    def backend(self, ability: Ability) -> Backend:
        if ability not in self.backends:
            self.backends[ability] = self._new_backend(ability)
        return self.backends[ability]

    def _new_backend(self, ability: Ability) -> Backend:
        lm, own = self.lm, runs_own_model(self.lm)
        if ability is Ability.GENERATE:
            chat = self.in_chat or (self.replies_in_chat and self.tokenizer.chat_template)
            return Writer(lm, self.chat if chat else None)
        if ability is Ability.CHOOSE:
            if own and is_masked(lm.config):
                raise InputError("A masked model answers no questions. Drop the asked probes.")
            return Chooser(lm, self.backend(Ability.SCORE), self.chat, self.tokenizer)
        if ability is Ability.SEE:
            if not (own and self.processor):
                raise InputError(
                    "Probes with images need a vision model with its processor; under lm_eval, "
                    "`--model hf-multimodal`."
                )
            return VisionBackend(lm.model, self._encoder(self.processor.tokenizer), self.processor)
        if own and is_masked(lm.config):
            return MaskedBackend(lm.model, lm.tokenizer, own_window(lm))
        if own and not lm.config.is_encoder_decoder:
            return CausalBackend(lm.model, self._encoder(lm.tokenizer))
        if own and SENTINEL in lm.tokenizer.get_vocab():
            return SentinelBackend(lm.model, lm.tokenizer, own_window(lm))
        return LoglikelihoodBackend(lm)

    def _encoder(self, tokenizer: Any) -> Encoder:
        return Encoder(tokenizer, own_window(self.lm), self.lm.add_bos_token, spanning=True)

    def describe(self, ability: Ability) -> dict[str, Any]:
        quantised = getattr(getattr(self.lm, "model", None), "is_quantized", False)
        return super().describe(ability) | {"dtype": self.dtype + ", quantised" * quantised}


class HarnessModel(LmModel):
    """The model that `lm_eval` was given."""

    def __init__(self, lm: LM, system: str | None = None, *, in_chat: bool = False) -> None:
        super().__init__(type(lm).__name__, system, in_chat=in_chat)
        hooks.vet(lm)
        self.lm, self.tokenizer = lm, getattr(lm, "tokenizer", None)
        self.processor = getattr(lm, "processor", None)
        stated = getattr(lm, "model_args", None)  # where vLLM and SGLang keep their dtype
        stated = stated.get("dtype") if isinstance(stated, dict) else None
        own = getattr(getattr(lm, "model", None), "dtype", stated)
        mixed = getattr(lm, "mixed_precision_dtype", None)
        self.dtype = str(mixed or own or "unknown").removeprefix("torch.")

    @cached_property
    def window(self) -> int | None:
        if runs_own_model(self.lm):
            return own_window(self.lm)
        return encoder.window if (encoder := encoder_for(self.lm)) else None

    def apply_template(self, messages: list[dict[str, Any]], *, asking: bool) -> Any:
        with fixed_date(self.tokenizer, self.processor):
            return self.lm.apply_chat_template(messages, add_generation_prompt=asking)

    def answer(self, requests: Sequence[Request], progress: Progress) -> list[Answer]:
        with hooks.mixed_precision(self.lm):
            return super().answer(requests, progress)
