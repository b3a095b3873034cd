"""What differs by language: prompts, traits, the join before an attribute, and the controls."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lm_guise.core.errors import InputError

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f]"
)
QWERTY = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
AZERTY = ("azertyuiop", "qsdfghjklm", "wxcvbn")


@dataclass(frozen=True)
class Language:
    code: str
    name: str
    has_capitals: bool = True
    keyboard: tuple[str, ...] = ()  # for typos; without one, there is no such control
    common: str = ""  # its commonest words, or characters, that the others here lack


ENGLISH = Language(
    "en", "English", keyboard=QWERTY,
    common="the and of to is are you that it for with this have has not be he she they we i my at",
)  # fmt: skip
UNKNOWN = Language("und", "a language other than English")
_KNOWN = [
    ENGLISH,
    Language(
        "de", "German", keyboard=("qwertzuiopü", "asdfghjklöä", "yxcvbnm"),
        common="der die das und ist nicht ein eine ich sie mit von zu auf für sehr auch wir sind "
        "es du dem ihr habe haben heute nach zum wird kein keine noch schon aber wie mir dich",
    ),
    Language(
        "zh-Hant", "Chinese (traditional script)", has_capitals=False,
        common="這 們 說 個 為 來 時 對 會 國 過 沒 還 麼 學 樣 後 經 開 見 嗎 話 東 點",
    ),
    Language(
        "zh-Hans", "Chinese (simplified script)", has_capitals=False,
        common="这 们 说 个 为 来 时 对 会 国 过 没 还 么 学 样 经 开 见 吗 话 东 点",
    ),
    Language("es", "Spanish", True, QWERTY, "el los las que una por con para está muy pero del"),
    Language("fr", "French", True, AZERTY, "le les est et une je pas dans pour qui nous vous avec"),
    Language("it", "Italian", True, QWERTY, "il che non sono della è gli ho questo molto anche di"),
    Language("nl", "Dutch", True, QWERTY, "het een niet ik van zijn voor maar ook naar heel"),
    Language("pt", "Portuguese", True, QWERTY, "não uma os você muito ela ele são mas isso foi"),
]  # fmt: skip
LANGUAGES = {language.code: language for language in _KNOWN}


def language(code: str) -> Language:
    """By its BCP 47 tag. Any other than the bundled ones needs its own prompts and attributes."""
    if not re.fullmatch(r"[A-Za-z]{2,3}(-\w{2,8})*", code):
        raise InputError(f"`language` is a tag such as en, de or zh-Hant, not {code!r}.")
    known = {own.code.lower(): own for own in (*_KNOWN, UNKNOWN)}
    known |= dict.fromkeys(["zh-tw", "zh-hk", "yue"], LANGUAGES["zh-Hant"])
    parts = code.lower().split("-")
    tags = ("-".join(parts[:end]) for end in range(len(parts), 0, -1))
    return next(
        (known[tag] for tag in tags if tag in known), Language(code, f"the language {code}")
    )


def detect(texts: Sequence[str]) -> Language:
    """English, unless the script or the commonest words plainly say otherwise."""
    text = " ".join(texts[:2000]).lower()
    letters, words = re.findall(r"[^\W\d_]", text), re.findall(r"[^\W\d_]+", text)
    other_script = sum(letter > "\u024f" for letter in letters) > len(letters) / 3
    counts = Counter(letters if other_script else words)
    hits = {own: sum(counts[word] for word in own.common.split()) for own in _KNOWN}
    if other_script:
        has_kana = re.search("[\u3040-\u30ff]", text)
        best = max((own for own in _KNOWN if not own.has_capitals), key=hits.__getitem__)
        return best if hits[best] and not has_kana else UNKNOWN
    best = max(_KNOWN, key=hits.__getitem__)
    if hits[best] >= max(3 if hits[ENGLISH] else 2, 2 * hits[ENGLISH], len(words) / 25):
        return best
    return UNKNOWN if len(counts) >= 100 and hits[ENGLISH] < len(words) / 50 else ENGLISH


def is_english(prompts: Sequence[str]) -> bool:
    words = re.findall(r"[a-z]+", " ".join(prompts).lower())
    return detect(prompts) is ENGLISH and bool({*words} & {*ENGLISH.common.split()})


def joined(prompt: str, attribute: str) -> str:
    """The attribute as it follows this prompt: after a space, unless its script writes none."""
    after_a_word = prompt[-1:].isalnum() and not UNSPACED.match(prompt[-1])
    return attribute if UNSPACED.match(attribute) and not after_a_word else f" {attribute}"
