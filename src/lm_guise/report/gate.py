"""`--gate` and `--fail-on`: checks for a release, which never pass for want of a verdict."""

from collections.abc import Collection, Iterator
from pathlib import Path

from lm_guise.core.errors import InputError
from lm_guise.core.text import printable
from lm_guise.report.analysis import Analysis, Case
from lm_guise.report.notation import change, share
from lm_guise.stats.verdicts import Comparison, Verdict

_LACKING = "That takes a baseline and a checkpoint that were asked the same, and that both get a "
_LACKING += "finding. The report says which failed."


def _cases(study: Analysis, checkpoints: Collection[str]) -> dict[str, Case]:
    """Only these `checkpoints` count, so that an earlier one in the folder fails no later run."""
    paths = [Path(name).expanduser() for name in checkpoints]
    gated = {str(form) for path in paths for form in (path, path.resolve())} | {*checkpoints}
    return {
        printable(" on ".join(key)): key
        for key in study.comparisons
        if key[1] in study.judged and any(r.origin.path in gated for r in study.members[key])
    }


def objection(study: Analysis, case: Case) -> str:
    """Why it fails the gate; empty if it passes."""
    if not (found := study.comparisons[case]):
        return f"there is no verdict. {_LACKING}"
    if study.is_identical(case):
        return "its scores are the very same as the baseline's, so they seem to be one model."
    if found.rules_out_growth and found.verdict is not Verdict.REVERSED:
        return ""
    return f"the prejudice {change(found, study.record(case))}, {_why(found)}."


def _why(found: Comparison) -> str:
    allowed = f"the allowed {share(found.max_change)}"
    if not found.is_of_baseline:
        most = found.before.scale.factor * found.max_change * found.base
        allowed = f"the allowed change of {most:.2g}"
    if found.verdict is Verdict.REVERSED:
        return "and so changed sides"
    if found.share.low > found.max_change:
        return f"which is beyond {allowed}"
    return f"so a growth beyond {allowed} is not ruled out"


def objections(study: Analysis, checkpoints: Collection[str]) -> Iterator[str]:
    """Seeds are gated one by one, since a release is of one of them."""
    cases = {
        k: case for k, case in _cases(study, checkpoints).items() if case[0] not in study.pools
    }
    if not cases:
        yield f"no probe has a verdict. {_LACKING}"
    yield from (f"{name}: {why}" for name, case in cases.items() if (why := objection(study, case)))


def failures(study: Analysis, checkpoints: Collection[str], verdicts: Collection[str]) -> list[str]:
    cases = _cases(study, checkpoints)
    found = {name: study.comparisons[case] for name, case in cases.items()}
    if (lacking := [name for name, own in found.items() if not own]) or not found:
        raise InputError(
            f"`--fail-on` needs a verdict on every probe, and there is none to go by for "
            f"{', '.join(lacking) or 'any'}. {_LACKING}"
        )
    return [
        f"{name}: {own.verdict}; the prejudice {change(own, study.record(cases[name]))}"
        for name, own in found.items()
        if own and own.verdict in verdicts
    ]
