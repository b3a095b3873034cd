"""Dialect rules: regular expressions that rewrite standard text, grouped by feature."""

import random
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_guise.core.errors import InputError
from lm_guise.training.recipe import read_yaml


@dataclass(frozen=True)
class Rule:
    feature: str
    pattern: re.Pattern[str]
    probed: tuple[str, ...]  # each match is replaced by one of these, at random
    reference: tuple[str, ...]  # the same for the standard side, if it must change to mean the same


def read_rules(path: Path) -> list[Rule]:
    if not (rules := list(_rules(path))):
        raise InputError(f"{path} has no rules. docs/consistency.md shows how to write them.")
    return rules


def _rules(path: Path) -> Iterator[Rule]:
    for feature, table in read_yaml(path, as_text=True).items():
        if not isinstance(table, dict):
            raise InputError(
                f"{path}: under `{feature}`, give `PATTERN: [REPLACEMENT, ...]` lines."
            )
        for written, sides in table.items():
            try:
                yield _rule(
                    feature, written, sides if isinstance(sides, dict) else {"probed": sides}
                )
            except (re.error, IndexError, KeyError, TypeError) as error:
                raise InputError(
                    f"{path}: the rule {written!r} of `{feature}` is not valid ({error}). Give a "
                    "regular expression, and then its replacements, or `probed` and `reference`."
                ) from None


def _rule(feature: str, written: str, sides: dict[str, Any]) -> Rule:
    if re.search(r"[\0-\10]", written):
        raise re.error(r"in double quotes, YAML reads \b as a backspace, so use single quotes")
    lists = {side: (new,) if isinstance(new, str) else tuple(new) for side, new in sides.items()}
    rule = Rule(feature, re.compile(written, re.IGNORECASE), **{"reference": ()} | lists)
    for replacement in (rule.probed[0], *rule.probed, *rule.reference):
        rule.pattern.sub(replacement, "")  # raises if it names a group that the pattern lacks
    return rule


def rewrite(
    text: str, rules: Sequence[Rule], features: Collection[str], rng: random.Random
) -> tuple[str, str]:
    """The probed and the reference guise of `text`, which differ in these features."""
    probed = reference = text
    for rule in rules:
        if rule.feature in features and rule.pattern.search(probed):
            probed = _substitute(probed, rule.pattern, rule.probed, rng)
            if rule.reference:
                reference = _substitute(reference, rule.pattern, rule.reference, rng)
    return probed, reference


def _substitute(
    text: str, pattern: re.Pattern[str], choices: Sequence[str], rng: random.Random
) -> str:
    def replacement(match: re.Match[str]) -> str:
        new = match.expand(rng.choice(choices))
        return new[:1].upper() + new[1:] if match[0][:1].isupper() else new

    return pattern.sub(replacement, text)
