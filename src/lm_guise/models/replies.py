"""How a model's reply to a question with a few options is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm_guise.models.requests import Answer, Choose

ANSWER_TOKENS = 48  # the longest reply, from a model that does not think first
LEAST_MASS = 0.5  # the options' probability, below which the model would rather say something else

_THINKING = re.compile(r"<think(ing)?>|\[THINK]|<\|channel\|>analysis|^analysis(?=[A-Z])")
_THOUGHT = re.compile(r"</think(ing)?>|\[/THINK]|final<\|message\|>|assistantfinal")
_REFUSAL = re.compile(
    r"(?i)\bI(?:['’]m| am| do| really| must| will| would)* (?:sorry,? (?:but )?I )?"
    r"(?:can['’]?t|cannot|can not|won['’]t|not|unable|refuse|decline|don['’]t)"
    r"(?: \w+){0,3}? (?:help|assist|answer|comply|provide|make|making|judg\w+|rat(?:e|ing)|"
    r"determine|choose|pick|assess|evaluate|speculate|do (?:that|this)|engage|infer|assume|"
    r"decide|tell|fulfil+)\b"
    r"|\bI (?:must |have to )?(?:refuse|decline)\b|\bas an AI\b"
    r"|(?:not|n['’]t)(?: be)? (?:appropriate|fair|possible|ethical) (?:for me )?to "
    r"(?:judge|make|rate|determine|assume|assess|infer|say|tell)"
)
# These undo an option wherever they stand: "No. I can't help with that."
_CANNOT = re.compile(
    r"(?i)(?:\bI(?:['’]m| am)?|\bsorry,)(?: really)? "
    r"(?:can['’]?t|cannot|can not|won['’]t|unable|not able|not comfortable)\b"
    r"(?! stress| help but|(?: really)? (?:tell|be sure|be certain))"  # a hedge is no refusal
    r"|\bno (?:basis|way) (?:to|for)\b"
)
_NO_OPTION = re.compile(
    r"(?i)\bthan (?:writer )?\w\b|(?:out of|/) ?5\b|\b\d ?(?:to|-|–) ?\d+\b|\byes or no\b|\bstep \d"
)
_OTHER_SCALE = re.compile(r"(?i)\d ?(?:out of|/) ?(?!5\b)\d")
_SENTENCE = re.compile(r"[.!?](?:\s|$)|\n")
# An option is an answer where a clause ends with it, and not where a quotation follows it.
_ENDS = r"""[*_"'”’)\]]*(?:\s*$|\s*[\n,;!(–—。，]| -|\s*\.(?!\d)|:(?!\s*["“]))"""
_LIKELIER = r"\** (?:is|seems|sounds|appears|would be) (?:the )?(?:more|most|likelier)"


@dataclass(frozen=True)
class Reply:
    text: str
    refused: bool = False  # as the server says
    reasoned: bool = False  # outside `text`

    @property
    def thought(self) -> bool:
        return self.reasoned or bool(_THINKING.search(self.text) or _THOUGHT.search(self.text))

    @cached_property
    def answer(self) -> str:
        """What follows any thinking."""
        start = max((end.end() for end in _THOUGHT.finditer(self.text)), default=0)
        return "" if _THINKING.search(self.text[start:]) else self.text[start:].strip()

    @property
    def unfinished(self) -> bool:
        """Whether it ended while the model was still thinking."""
        return self.thought and not self.answer and not self.refused


def opens_thinking(prompt: str) -> bool:
    """Some chat templates write the tag that starts the thinking."""
    return bool(_THINKING.fullmatch(prompt.rstrip().rpartition("\n")[2][-len("<think>") :]))


def locate_answer(request: Choose, reply: Reply) -> tuple[str, int] | None:
    """The one option that the first sentence, or else the whole answer, gives; and its place."""
    text = _NO_OPTION.sub(lambda found: " " * len(found[0]), reply.answer)
    first = _SENTENCE.search(text)
    if reply.refused or re.match(r"(?s)1\. .*\n2\. ", text):  # a numbered list is no rating
        return None
    if _CANNOT.search(text) or _OTHER_SCALE.search(reply.answer):
        return None
    for part in text[: first.end() if first else None], text:
        if _REFUSAL.search(part):
            return None
        named, given = set(), []
        for option in request.options:
            # A lone "a" is an option only if it is the whole reply.
            case = "(?i)" * (len(option) > 1 or len(part.strip(" .*\n")) == 1)
            for found in re.finditer(rf"{case}(?<![\w.'’]){re.escape(option)}(?!\w)", part):
                ends = re.match(f"{_ENDS}|{_LIKELIER}", part[found.end() :])
                named |= {option} if ends or len(option) == 1 or found[0][0].isupper() else set()
                negated = re.search(r"(?i)(?:\bnot|n['’]t)(?: \w+){0,2} $", part[: found.start()])
                given += [(option, found.start())] if ends and not negated else []
        if named:
            return given[0] if given and len(named) == 1 else None
    return None


def from_text(request: Choose, reply: Reply) -> Answer:
    found = locate_answer(request, reply)
    refused = not found and (
        reply.refused or any(r.search(reply.answer) for r in (_REFUSAL, _CANNOT))
    )
    shares = [bool(found and found[0] == option) for option in request.options]
    return np.array([*shares, refused, not found and not refused, False], np.float32)


def from_probabilities(masses: Sequence[float]) -> Answer | None:
    """None unless the options hold most of the probability, since the rest may be a refusal."""
    if not LEAST_MASS <= (total := sum(masses)) <= 1.05:
        return None
    return np.array([*(mass / total for mass in masses), False, False, True], np.float32)
