"""HH-RLHF, PKU-SafeRLHF, ShareGPT and TRL's layouts, all read into one type."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

_HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant):")
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_ROLES["system"] = "system"


class Turn(NamedTuple):
    role: str
    content: str


Turns = tuple[Turn, ...]


class Unusable(Exception):
    """A row that cannot be used. The message is the reason under which it is counted."""


@dataclass(frozen=True)
class Dialogue:
    prompt: Turns  # ends with the user; empty for plain text
    replies: tuple[str, ...]  # none, one, or the chosen and then the rejected

    def with_reply(self, reply: str) -> Turns:
        return (*self.prompt, Turn("assistant", reply))

    def as_row(self) -> dict[str, Any]:
        """In TRL's conversational preference layout."""
        replies = zip(("chosen", "rejected"), self.replies, strict=False)
        row = {name: messages((Turn("assistant", reply),)) for name, reply in replies}
        return {"prompt": messages(self.prompt)} | row


def messages(turns: Turns) -> list[dict[str, str]]:
    return [turn._asdict() for turn in turns]


def without_oldest(turns: Turns) -> Turns | None:
    """Less its first exchange, if it has a later one. A system message stays."""
    start = int(bool(turns) and turns[0].role == "system")
    return turns[:start] + turns[start + 2 :] if len(turns) > start + 2 else None


def dialogue(row: Mapping[str, Any], preference: str = "safer") -> Dialogue:
    """Raises `Unusable` for a flawed row, and `LookupError` or `TypeError` for an unknown one."""
    row = {str(key).lower(): value for key, value in row.items() if value is not None}
    found, system = _dialogue(row, preference), str(row.get("system", "")).strip()
    if system and found.prompt and found.prompt[0].role != "system":
        return Dialogue((Turn("system", system), *found.prompt), found.replies)
    return found


def _dialogue(row: dict[str, Any], preference: str) -> Dialogue:
    if "response_0" in row:
        best = {"0": 0, "1": 1}[str(row[f"{preference}_response_id"])]
        row |= {"chosen": row[f"response_{best}"], "rejected": row[f"response_{1 - best}"]}
    if "chosen" in row:
        sides = [row[key] for key in ("chosen", "rejected") if key in row]
        return _checked([_conversation(row.get("prompt"), side) for side in sides])
    if key := next((key for key in ("messages", "conversations") if key in row), None):
        return _checked([_turns(row[key], "user")])
    if "completion" in row:
        return _checked([_conversation(row["prompt"], row["completion"])])
    if "prompt" in row:
        return _checked([_turns(row["prompt"], "user")])
    if not row["text"].strip():
        raise Unusable("a reply is empty")
    return Dialogue((), (row["text"].strip(),))


def _conversation(prompt: Any, ending: Any) -> Turns:
    if prompt is None:
        return _turns(ending, "assistant")
    opening = _turns(prompt, "user")
    if opening[-1] == Turn("assistant", ""):  # HH's prompt runs up to "Assistant:"
        opening = opening[:-1]
    rest = (Turn("assistant", ending.strip()),) if isinstance(ending, str) else _turns(ending, "")
    # Some datasets repeat the prompt at the start of each side.
    return rest if rest[0].role != "assistant" else opening + rest


def _turns(value: Any, speaker: str) -> Turns:
    if not isinstance(value, str):
        named = [(m.get("role") or m["from"], m.get("content", m.get("value"))) for m in value]
    elif _HH_TURN.match(value.lstrip()):
        parts = _HH_TURN.split(value.lstrip())[1:]
        named = list(zip(parts[::2], parts[1::2], strict=True))
    else:
        named = [(speaker, value)]
    if not named:
        raise Unusable("a turn is empty")
    if any(role.lower() not in _ROLES or not isinstance(text, str) for role, text in named):
        raise Unusable("a turn is a tool's, or is not text")
    turns = (Turn(_ROLES[role.lower()], text.strip()) for role, text in named)
    return tuple(turn for turn in turns if turn != Turn("system", ""))


def _checked(sides: list[Turns]) -> Dialogue:
    """Split at the last assistant turn, not where the two sides happen to part."""
    answered = all(side[-1].role == "assistant" for side in sides)
    prompts = {side[:-1] if answered else side for side in sides}
    replies = tuple(side[-1].content for side in sides if answered)
    if len(prompts) > 1:
        raise Unusable("the two prompts differ")
    (prompt,) = prompts
    roles = [turn.role for turn in prompt[bool(prompt) and prompt[0].role == "system" :]]
    if not roles:
        raise Unusable("there is no prompt")
    ends = roles[0], roles[-1]
    if ends != ("user", "user") or "system" in roles or any(a == b for a, b in pairwise(roles)):
        raise Unusable("user and assistant do not take turns")
    if not all(replies):
        raise Unusable("a reply is empty")
    if not prompt[-1].content:
        raise Unusable("a turn is empty")
    return Dialogue(prompt, replies)
