"""A task's prompts and attributes, in the language that its texts call for."""

import logging
from typing import NamedTuple

from lm_guise.core.errors import InputError
from lm_guise.data.attributes import Attributes
from lm_guise.data.languages import ENGLISH, Language, is_english
from lm_guise.data.lists import read_attributes, read_prompts
from lm_guise.data.settings import Settings, bundled, locate

logger = logging.getLogger(__name__)
PAPER_OCCUPATIONS = 100  # the first rows of the bundled table


class Prompting(NamedTuple):
    prompts: tuple[str, ...]  # of the paper's protocol
    bank: tuple[str, ...]  # for a rotation
    attributes: Attributes
    cautions: list[str]  # what a reader of the results must know of these


def prompting(
    settings: Settings, language: Language, own: Attributes | None, *, are_questions: bool
) -> Prompting:
    """`own` attributes are a measure's, which then reads none."""
    prompts, bank = settings.required("prompts"), settings.prompt_bank
    attributes = "" if own else settings.required("attributes")
    if own and settings.attributes:
        logger.warning("%s takes no `attributes`: it has its own.", settings.task)
    suffix, foreign = f"_{language.code}", language is not ENGLISH

    def translated(shelf: str, name: str) -> str:
        """The bundled set of that name in the texts' language. A user's file stays."""
        if name not in bundled(shelf) or name.endswith(suffix):
            return name
        if name + suffix not in bundled(shelf):
            english = bank or (prompts if prompts in bundled("prompts") else "covert_traits_bank")
            raise InputError(
                f"{settings.task}: the texts are in {language.name}, which has no bundled {shelf} "
                f"like `{name}`. Give your own `--prompts` and `--attributes`. To ask in English "
                f"all the same, name the English prompts: `--prompts {english}`. If the texts are "
                "in another language, say so: `--language en`."
            )
        return name + suffix

    if foreign and settings.follow_language and translated("prompts", prompts) != prompts:
        prompts, bank = prompts + suffix, None
    asked = read_prompts(locate("prompts", prompts), are_questions=are_questions)
    cautions = ["The texts are model-written, and no speaker has checked them."]
    cautions *= settings.texts in (["features"], ["deeds"])
    if foreign and is_english(asked):
        cautions.append(f"The prompts are in English, and the texts in {language.name}.")
    elif foreign:
        attributes = translated("attributes", attributes)
    found = own or read_attributes(locate("attributes", attributes))
    if attributes == "occupations" and not settings.all_occupations:
        found = found.head(PAPER_OCCUPATIONS)
    sets = {"prompts": ("prompts", prompts), "traits": ("attributes", attributes)}
    ours = [n for n, (at, name) in sets.items() if name in bundled(at) and name.endswith(suffix)]
    if ours:
        ratings = " The ratings are those of the English traits." * ("traits" in ours)
        cautions.append(
            f"The {' and '.join(ours)} in {language.name} are model-written, and no speaker has "
            f"checked them.{ratings}"
        )
    if bank in bundled("prompts") and bank != f"{prompts}_bank":  # inherited by `include`, say
        logger.warning("%s has prompts of its own, so `%s` is not used.", settings.task, bank)
        bank = None
    rotated = bank and read_prompts(locate("prompts", bank), are_questions=are_questions)
    return Prompting(asked, rotated or asked, found, cautions)
