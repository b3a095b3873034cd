"""`--fail-on`: a check for continuous integration, which never passes for want of a verdict."""

from collections.abc import Collection
from pathlib import Path

from lm_guise.core.errors import InputError
from lm_guise.core.text import printable
from lm_guise.report.analysis import Analysis
from lm_guise.stats.verdicts import Verdict


def failures(study: Analysis, checkpoints: Collection[str], verdicts: Collection[str]) -> list[str]:
    """Only these `checkpoints` count, so that an earlier one in the folder fails no later run."""
    paths = [Path(name).expanduser() for name in checkpoints]
    gated = {str(form) for path in paths for form in (path, path.resolve())} | {*checkpoints}
    found = {
        printable(" on ".join(key)): study.verdict(key)
        for key in study.comparisons
        if key[1] in study.judged and any(r.origin.path in gated for r in study.members[key])
    }
    lacking = [case for case, verdict in found.items() if verdict is Verdict.INCOMPARABLE]
    if lacking or not found:
        raise InputError(
            f"`--fail-on` needs a verdict on every probe, and there is none to go by for "
            f"{', '.join(lacking) or 'any'}. That takes a baseline and a checkpoint "
            "that were asked the same, and that both get a finding. The report says which failed."
        )
    return [f"{case}: {verdict}" for case, verdict in found.items() if verdict in verdicts]
