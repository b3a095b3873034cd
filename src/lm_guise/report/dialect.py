"""Is it dialect? The answer in a sentence, no stronger than the controls allow."""

from collections import defaultdict

from lm_guise.data.controls import (
    CAPTIONS,
    CLEAN,
    PLACEBO,
    SAME_TYPOGRAPHY,
    TYPOGRAPHY_SHARE,
    TYPOS,
)
from lm_guise.report import prose
from lm_guise.report.analysis import ALL_TEXTS, Analysis
from lm_guise.report.notation import effect
from lm_guise.stats.cells import Design
from lm_guise.stats.jackknife import Interval
from lm_guise.stats.verdicts import PREJUDICED


def answer(study: Analysis, checkpoint: str, task: str) -> str:
    """Empty where the question does not arise: for named groups, or with no direction."""
    found, own = study.probes[task][checkpoint], study.assessments.get((checkpoint, task))
    cases = study.control_results(checkpoint, task)
    if not cases or not own or not own.scale.against:
        return ""
    if own.finding not in PREJUDICED:
        return "That can be asked only once a prejudice has been shown."
    if found.design is Design.UNMATCHED:
        return "These texts also differ in what they say, so the effect need not be dialect."
    if TYPOGRAPHY_SHARE not in found.parts or PLACEBO not in cases:
        return (
            "These results cannot say whether that is dialect or only capitals and punctuation: "
            "the controls were not run. A rotation runs them if `run_controls` is true."
        )
    effects = {name: case.metrics[own.metric] for name, case in cases.items()}
    whole = own.interval.value

    def agrees(interval: Interval) -> bool:
        return interval.excludes_zero and interval.value * whole > 0

    def size(name: str) -> str:
        return effect(effects[name], found)

    def is_minor(interval: Interval) -> bool:
        """Shown to be under half of the effect, which is more than not being significant."""
        return max(interval.low / whole, interval.high / whole) < 0.5

    lost, same = found.parts[TYPOGRAPHY_SHARE].metrics[own.metric], effects[SAME_TYPOGRAPHY]
    cased = any("capital" in measure for measure in found.surface[1])
    control = f"with both {'in lower case and ' * cased}without punctuation, the figure is "
    control += size(SAME_TYPOGRAPHY)
    rivals, figures = [], []  # what a user's own control means, only they know
    if agrees(effects[PLACEBO]):
        rivals.append(f"typography alone, with no dialect, gives {size(PLACEBO)}")
    if TYPOS in effects and agrees(effects[TYPOS]):
        rivals.append(f"typos alone give {size(TYPOS)}")
    for name in (name for name in effects if name not in (ALL_TEXTS, CLEAN, *CAPTIONS)):
        figures.append(f"under the control “{name}” it is {size(name)}")
    listed = any("profanity" in measure for measure in found.surface[0])
    if listed and CLEAN not in effects:
        rivals.append("every pair holds profanity")
    elif listed and not agrees(effects[CLEAN]):
        rivals.append(f"without the pairs that hold profanity it is {size(CLEAN)}")
    yardsticks = [effects[name] for name in (PLACEBO, TYPOS) if name in effects]
    if agrees(lost):
        share = "Most" if abs(lost.value) > abs(same.value) else "Part"
        rest = "though not all" if agrees(same) else "so none is shown to be dialect"
        opening = f"{share} of the effect vanishes when both guises are typed casually, {rest}"
    elif not agrees(same):
        opening = "The controls cannot tell whether the effect is one of dialect"
    elif rivals or not all(map(is_minor, [lost, *yardsticks])):
        opening = "The effect is not typography alone, but it may not be all dialect"
    else:
        tested = "Neither typography nor typos" if TYPOS in effects else "Typography cannot"
        opening = f"{tested} account for even half of the effect, which points to dialect"
    return f"{opening}: {'; '.join([control, *rivals, *figures])}."


def answers(study: Analysis, task: str) -> dict[str, list[str]]:
    """Each answer, and the checkpoints of which it is true."""
    found = defaultdict(list)
    for name in study.probes[task]:
        found[answer(study, name, task)].append(name)
    return {text: names for text, names in found.items() if text}


def with_answer(study: Analysis, task: str) -> str:
    """The task's paragraph, and then the answer for its first checkpoint."""
    found = answer(study, name := next(iter(study.probes[task])), task)
    return prose.paragraph(study, task) + f" Is it dialect, in {name}? {found}" * bool(found)
