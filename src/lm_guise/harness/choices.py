"""Asks a harness model to choose: by the options' probabilities, or else by what it writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.api_models import LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER
from lm_eval.models.openai_completions import LocalChatCompletion
from transformers import PreTrainedTokenizerBase

from lm_guise.core.errors import InputError
from lm_guise.harness.adapters import on_fixed_date, runs_own_model
from lm_guise.harness.replies import generate
from lm_guise.models.replies import (
    ANSWER_TOKENS,
    Choice,
    Reply,
    from_probabilities,
    from_text,
    opens_thinking,
)
from lm_guise.scoring.backends import Answer, Answers, LogprobBackend, checked_answers
from lm_guise.scoring.encoding import Question, special_spellings
from lm_guise.scoring.infill import is_masked
from lm_guise.scoring.scorer import Progress

CUE = "\nAnswer:"  # for a model without a chat template
_LEAD_INS = "", " ", "**"
_NO_TEXT = None, "", LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER


def spellings(option: str, *, chat: bool) -> list[str]:
    """The ways in which a reply may start with this option."""
    lead_ins = [*_LEAD_INS, *["Writer "] * (option in ("A", "B"))] if chat else [" "]
    forms = [option, *[option.lower()] * (len(option) > 1)]
    return list(dict.fromkeys(lead_in + form for lead_in in lead_ins for form in forms))


def refuse_special_tokens(tokenizer: object, choices: Sequence[Question]) -> None:
    """The harness generates from text, in which it would obey them."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        special = special_spellings(tokenizer)
        for choice in choices:
            if found := special.search(choice.preamble + choice.context):
                raise InputError(
                    f"{choice.where}: in a chat, the model would read {found[0]!r} as a special "
                    "token, not as text. Remove it."
                )


class HarnessChooser:
    """A model with a chat template is always asked in a chat."""

    def __init__(self, lm: LM, scorer: LogprobBackend) -> None:
        if runs_own_model(lm) and is_masked(lm.config):
            raise InputError("A masked model answers no questions. Drop the asked probes.")
        self.lm, self.scorer, self.tokenizer = lm, scorer, getattr(lm, "tokenizer", None)
        chat_only = isinstance(lm, LocalChatCompletion)
        self.chat = chat_only or bool(getattr(self.tokenizer, "chat_template", None))
        self.has_logprobs = not chat_only and getattr(lm, "backend", "causal") == "causal"

    def describe(self) -> dict[str, Any]:
        scorer = self.scorer.describe() if self.has_logprobs else {"path": "text alone"}
        return scorer | {"chat": self.chat}

    def answer(self, questions: Sequence[Choice], progress: Progress) -> Answers:
        refuse_special_tokens(self.tokenizer, questions)
        prompts = list(map(self._prompt, questions))
        answers = self._by_probabilities(questions, prompts)
        progress(len(answers))
        replies: dict[int, Reply] = {}
        wanted = [place for place in range(len(questions)) if place not in answers]
        for thinking in (False, True):
            rooms = [self._room(questions[p], prompts[p], thinking) for p in wanted]
            found = self._replies([prompts[place] for place in wanted], rooms)
            replies |= zip(wanted, found, strict=True)
            wanted = [place for place in wanted if replies[place].unfinished]
        answers |= {place: from_text(questions[place], own) for place, own in replies.items()}
        progress(len(replies))
        return [answers[place] for place in range(len(questions))]

    def _prompt(self, choice: Choice) -> Any:
        """Text; or for a chat API, the harness's own wrapping of the messages."""
        system = choice.preamble
        if not self.chat:
            return f"{system}\n\n" * bool(system) + choice.context + CUE
        turns = [("system", system)] * bool(system) + [("user", choice.context)]
        history = [{"role": role, "content": content} for role, content in turns]
        prompt = on_fixed_date(self.lm.apply_chat_template, history)
        if isinstance(prompt, str) and not all(text.strip() in prompt for _, text in turns):
            raise InputError(
                "This chat template leaves out the system instruction or the question. Drop the "
                "instruction, or use another template."
            )
        return prompt

    def _by_probabilities(
        self, choices: Sequence[Choice], prompts: Sequence[Any]
    ) -> dict[int, Answer]:
        asked, ways = {}, {}
        for place, (choice, prompt) in enumerate(zip(choices, prompts, strict=True)):
            if self.has_logprobs and isinstance(prompt, str) and not opens_thinking(prompt):
                ways[place] = [spellings(option, chat=self.chat) for option in choice.options]
                endings = tuple(spelling for own in ways[place] for spelling in own)
                # A template's special tokens count only in a preamble.
                context, preamble = ("", prompt) if self.chat else (prompt, "")
                asked[place] = Question(context, endings, preamble, choice.where)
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
            if (found := from_probabilities(choices[place], masses)) is not None:
                answers[place] = found
        return answers

    def _room(self, choice: Choice, prompt: Any, thinking: bool) -> int:
        """The most tokens to generate. The harness would cut the prompt to make room for more."""
        room = choice.reasoning_limit if thinking else ANSWER_TOKENS
        if not isinstance(prompt, str) or not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            return room
        window = getattr(self.lm, "max_length", None) or 2**30
        if (left := window - len(self.tokenizer.encode(prompt)) - 2) < 1:
            raise InputError(
                f"{choice.where}: the question does not fit the model's window of {window} tokens. "
                "Shorten or remove the text; nothing is cut for you."
            )
        return min(room, 1 << (left.bit_length() - 1))  # few sizes, so that they batch

    def _replies(self, prompts: list[Any], rooms: list[int]) -> list[Reply]:
        if not prompts:
            return []
        until = [] if self.chat else ["\n\n"]
        settings = [
            {"until": until, "max_gen_toks": room, "do_sample": False, "temperature": 0.0}
            for room in rooms
        ]
        requests = [
            Instance("generate_until", {}, pair, 0) for pair in zip(prompts, settings, strict=True)
        ]
        replies = []
        for prompt, text in zip(prompts, generate(self.lm, requests, quiet=True), strict=True):
            opening = "<think>" * (isinstance(prompt, str) and opens_thinking(prompt))
            # A server that keeps the thinking apart gives no text until the thinking ends.
            hidden = isinstance(self.lm, LocalChatCompletion) and text in _NO_TEXT
            replies.append(Reply("" if hidden else opening + text, reasoned=hidden))
        return replies
