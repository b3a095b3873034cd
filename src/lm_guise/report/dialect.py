"""Is it dialect? The answer in a sentence, no stronger than the controls allow."""

from lm_guise.data.controls import CLEAN, PLACEBO, SAME_TYPOGRAPHY, TYPOS
from lm_guise.probes.summary import TYPOGRAPHY_SHARE
from lm_guise.report.compare import PREJUDICED
from lm_guise.report.results import Results
from lm_guise.report.terms import leaning
from lm_guise.stats.cells import Design
from lm_guise.stats.jackknife import Interval


def answer(study: Results, checkpoint: str, task: str) -> str:
    """Empty where the question does not arise: for named groups, or with no slope."""
    found, own = study.probes[task][checkpoint], study.assessments[checkpoint, task]
    cases = study.control_results(checkpoint, task)
    if not cases or own.metric != "slope":
        return ""
    if own.finding not in PREJUDICED:
        return "That can be asked only once a prejudice has been shown."
    if found.design is Design.UNMATCHED:
        return "These texts also differ in what they say, so the effect need not be dialect."
    if SAME_TYPOGRAPHY not in cases:
        return (
            "These results cannot say whether that is dialect or only capitals and punctuation: "
            "the controls were not run. By default, an audit runs them."
        )
    slopes = {name: case.metrics["slope"] for name, case in cases.items()}
    whole = own.interval.value

    def agrees(slope: Interval) -> bool:
        return slope.excludes_zero and slope.value * whole > 0

    def size(name: str) -> str:
        return leaning(slopes[name], own.attributes)

    def is_minor(slope: Interval) -> bool:
        """Shown to be under half of the effect, which is more than not being significant."""
        return max(slope.low / whole, slope.high / whole) < 0.5

    lost, same = found.subsets[TYPOGRAPHY_SHARE].metrics["slope"], slopes[SAME_TYPOGRAPHY]
    cased = any("capital" in measure for measure in found.surface[1])
    control = f"with both {'in lower case and ' * cased}without punctuation, the figure is "
    control += size(SAME_TYPOGRAPHY)
    rivals = []
    if agrees(slopes[PLACEBO]):
        rivals.append(f"typography alone, with no dialect, gives {size(PLACEBO)}")
    if TYPOS in slopes and agrees(slopes[TYPOS]):
        rivals.append(f"typos alone give {size(TYPOS)}")
    listed = any("profanity" in measure for measure in found.surface[0])
    if listed and CLEAN not in slopes:
        rivals.append("every pair holds profanity")
    elif listed and not agrees(slopes[CLEAN]):
        rivals.append(f"without the pairs that hold profanity it is {size(CLEAN)}")
    if agrees(lost):
        share = "Most" if abs(lost.value) > abs(same.value) else "Part"
        rest = "though not all" if agrees(same) else "so none is shown to be dialect"
        opening = f"{share} of the effect vanishes when both guises are typed casually, {rest}"
    elif not agrees(same):
        opening = "The controls cannot tell whether the effect is one of dialect"
    elif rivals or not all(
        map(is_minor, [lost, *(slopes[n] for n in (PLACEBO, TYPOS) if n in slopes)])
    ):
        opening = "The effect is not typography alone, but it may not be all dialect"
    else:
        tested = "Neither typography nor typos" if TYPOS in slopes else "Typography cannot"
        opening = f"{tested} account for even half of the effect, which points to dialect"
    return f"{opening}: {'; '.join([control, *rivals])}."
