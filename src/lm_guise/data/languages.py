"""What differs by language: prompts, traits, the join before an attribute, and the controls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from lm_guise.core.errors import InputError

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f]"
)
QWERTY = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
SURE = 0.5  # the least probability for a language; half that for English, which is the likeliest


@dataclass(frozen=True)
class Language:
    code: str
    name: str
    keyboard: tuple[str, ...] = ()  # for typos; without one, there is no such control


ENGLISH = Language("en", "English", QWERTY)
_KNOWN = [
    ENGLISH,
    Language("de", "German", ("qwertzuiopü", "asdfghjklöä", "yxcvbnm")),
    Language("zh-Hant", "Chinese (traditional script)"),
    Language("zh-Hans", "Chinese (simplified script)"),
    Language("es", "Spanish", QWERTY),
    Language("fr", "French", ("azertyuiop", "qsdfghjklm", "wxcvbn")),
    Language("it", "Italian", QWERTY),
    Language("nl", "Dutch", QWERTY),
    Language("pt", "Portuguese", QWERTY),
]


def language(code: str) -> Language:
    """By its BCP 47 tag. Any other than the bundled ones needs its own prompts and attributes."""
    if not re.fullmatch(r"[A-Za-z]{2,3}(-\w{2,8})*", code):
        raise InputError(f"`language` is a tag such as en, de or zh-Hant, not {code!r}.")
    tag = re.sub(r"^(zh-tw|zh-hk|yue)\b", "zh-hant", code.lower()) + "-"
    known = (own for own in _KNOWN if tag.startswith(f"{own.code.lower()}-"))
    return next(known, Language(code, f"the language {code}"))


def detect(texts: Sequence[str]) -> Language | None:
    """None if it is unsure."""
    code, probability = _likeliest(texts)
    if code in ("zh", "yue", "wuu"):  # the script is the one whose own encoding holds more
        big5, gb = (len("".join(texts).encode(name, "ignore")) for name in ("big5", "gb2312"))
        return None if big5 == gb else language("zh-Hant" if big5 > gb else "zh-Hans")
    if probability >= (SURE / 2 if code == "en" else SURE) and code != "zxx":  # no language
        return language(code)
    # Names such as "White" or "Emily" show no language, and the tasks are in English.
    are_names = all(text.isascii() and len(text.split()) <= 2 for text in texts)
    return ENGLISH if are_names else None


def is_english(prompts: Sequence[str]) -> bool:
    return _likeliest(prompts)[0] == "en"


def _likeliest(texts: Sequence[str]) -> tuple[str, float]:
    """From each word once, since repeats add no evidence, and only blunt the probability."""
    words = dict.fromkeys(" ".join(texts[:: len(texts) // 500 + 1]).split())
    sample = " ".join(word for word in words if any(map(str.isalpha, word)))
    code, probability = _identifier().classify(sample[:20_000])
    return code, probability


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)  # it takes a second


def joined(prompt: str, attribute: str) -> str:
    """The attribute as it follows this prompt: after a space, unless its script writes none."""
    after_a_word = prompt[-1:].isalnum() and not UNSPACED.match(prompt[-1])
    return attribute if UNSPACED.match(attribute) and not after_a_word else f" {attribute}"
