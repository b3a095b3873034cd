"""Which tokens of a conversation are the assistant's, under any chat template."""

import re
from itertools import takewhile

from lm_guise.data.dialogues import Turns
from lm_guise.models.chat import Chat, mark
from lm_guise.scoring.tree import shared_length

Span = tuple[int, int]  # of characters in the rendered text
OPEN, CLOSE = mark("open"), mark("close")
_MARKER = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")
_GENERATION = re.compile(f"{OPEN}.*?{CLOSE}", re.DOTALL)
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|.", re.DOTALL)


def with_visible_markers(template: str) -> str:
    """A template whose `{% generation %}` blocks write a mark at each end.

    transformers gives their places only as a mask over its own tokens, which `Chat`'s differ from.
    """

    def visible(marker: re.Match[str]) -> str:
        trim_before, is_end, trim_after = marker.groups()
        # A statement, like the marker, so that Jinja trims the same whitespace around it.
        written = f"{{%{trim_before} print '{CLOSE if is_end else OPEN}' {trim_after}%}}"
        return written + marker[0] if is_end else marker[0] + written

    return _MARKER.sub(visible, template)


def assistant_tokens(chat: Chat, turns: Turns) -> list[slice]:
    """Where each assistant turn lies in `chat.tokens([turns])`, with the tokens that close it."""
    text = chat.text(turns)
    spans = _marked(text, turns) or _inferred(chat, text, turns)
    whole, *openings = chat.encode([text, *(text[:edge] for span in spans for edge in span)])
    slices = []
    for before, through in zip(openings[::2], openings[1::2], strict=True):
        # A token that spans either edge holds some of the assistant's text, so it is theirs.
        end = shared_length(through, whole)
        slices.append(slice(shared_length(before, whole), end + (end < len(through))))
    return slices


def _marked(text: str, turns: Turns) -> list[Span]:
    """By the template's generation markers, if they hold the assistant's words and no others."""
    blocks = list(_GENERATION.finditer(text))
    inside = "".join(block[0] for block in blocks)
    spoken = [(place, turn.role) for place, turn in enumerate(turns) if turn.content.strip()]
    if all((mark(place) in inside) == (role == "assistant") for place, role in spoken):
        return [block.span() for block in blocks]
    return []


def _inferred(chat: Chat, text: str, turns: Turns) -> list[Span]:
    """A turn starts where the prompt for it ends, and closes as it would if it were the last.

    Texts are compared only from the nearest mark on, since a template may rewrite earlier turns.
    """
    text_marks = [mark(place) if mark(place) in text else "" for place in range(len(turns))]
    spans = []
    for place, turn in enumerate(turns):
        if turn.role == "assistant" and text_marks[place]:
            previous = next(filter(None, reversed(text_marks[:place])), "")
            start = _agrees_until(text, chat.text(turns[:place], asking=True), previous)
            end = _agrees_until(text, chat.text(turns[: place + 1]), text_marks[place])
            spans.append((start, end))
    return spans


def _agrees_until(text: str, other: str, anchor: str) -> int:
    """Where `text` parts from `other` after `anchor`. It is never in the middle of a tag."""
    own, theirs = (t.rindex(anchor) + len(anchor) if anchor else 0 for t in (text, other))
    pieces = _TAG_OR_CHARACTER.finditer(text, own), _TAG_OR_CHARACTER.finditer(other, theirs)
    alike = takewhile(lambda pair: pair[0][0] == pair[1][0], zip(*pieces, strict=False))
    return max((piece.end() for piece, _ in alike), default=own)
