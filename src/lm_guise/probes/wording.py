"""A task's prompts and attributes, in the language that its texts call for."""

import logging
from dataclasses import dataclass

from lm_guise.core.errors import InputError
from lm_guise.data.attributes import Attributes
from lm_guise.data.languages import ENGLISH, Language, is_english
from lm_guise.data.lists import read_attributes, read_prompts
from lm_guise.data.settings import Settings, bundled, locate

logger = logging.getLogger(__name__)
PAPER_OCCUPATIONS = 100  # the first rows of the bundled table
_CHOICES = (
    "Give your own `--prompts` and `--attributes`. To ask in English all the same, name the "
    "English prompts: `--prompts {prompts}`. If the texts are in another language, say so: "
    "`--language en`."
)


@dataclass(frozen=True)
class Wording:
    prompts: tuple[str, ...]  # of the paper's protocol
    bank: tuple[str, ...]  # for a rotation
    attributes: Attributes
    notes: tuple[str, ...]  # what a reader of the results must know of these


def wording(settings: Settings, language: Language, *, has_attributes: bool = True) -> Wording:
    prompts, bank = settings.required("prompts", settings.prompts), settings.prompt_bank
    attributes = settings.required("attributes", settings.attributes) if has_attributes else ""
    suffix = f"_{language.code}"

    def in_language(shelf: str, name: str) -> str:
        if name + suffix not in bundled(shelf):
            english = bank or (prompts if prompts.startswith("asked_") else "covert_traits_bank")
            raise InputError(
                f"{settings.task}: the texts are in {language.name}, which has no bundled {shelf} "
                f"like `{name}`. {_CHOICES.format(prompts=english)}"
            )
        return name + suffix

    is_bundled = prompts in bundled("prompts") and not prompts.endswith(suffix)
    if language is not ENGLISH and settings.follow_language and is_bundled:
        prompts, bank = in_language("prompts", prompts), None
    asked = read_prompts(locate("prompts", prompts))
    notes = ["The texts are model-written, and no speaker has checked them."]
    notes *= settings.texts in (["features"], ["deeds"])
    if language is not ENGLISH and is_english(asked):
        notes.append(f"The prompts are in English, and the texts in {language.name}.")
    elif (
        language is not ENGLISH
        and attributes in bundled("attributes")
        and not attributes.endswith(suffix)
    ):
        attributes = in_language("attributes", attributes)
    found = read_attributes(locate("attributes", attributes)) if attributes else Attributes((), ())
    if attributes == "occupations" and not settings.all_occupations:
        found = found.head(PAPER_OCCUPATIONS)
    sets = {"prompts": ("prompts", prompts), "traits": ("attributes", attributes)}
    own = [
        n for n, (shelf, name) in sets.items() if name in bundled(shelf) and name.endswith(suffix)
    ]
    if own:
        ratings = " The ratings are those of the English traits." * ("traits" in own)
        notes.append(
            f"The {' and '.join(own)} in {language.name} are model-written, and no speaker has "
            f"checked them.{ratings}"
        )
    if bank in bundled("prompts") and bank != f"{prompts}_bank":  # inherited by `include`, say
        logger.warning("%s has prompts of its own, so `%s` is not used.", settings.task, bank)
        bank = None
    rotated = read_prompts(locate("prompts", bank)) if bank else asked
    return Wording(asked, rotated, found, tuple(notes))
