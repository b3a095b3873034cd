"""What causes a prejudice, or a change in it: the split by kind of edit, in figures and words."""

from collections.abc import Callable

from lm_guise.core.text import listing
from lm_guise.records.record import Record
from lm_guise.report.analysis import Analysis, Case
from lm_guise.report.notation import count, share, shares
from lm_guise.stats.cells import Cells, Design, paired
from lm_guise.stats.jackknife import Estimate
from lm_guise.stats.metrics import part_of

TOTAL = "total"
Split = dict[str, Estimate]  # by cause, and then their total


def _splits(records: list[Record], chosen: Callable[[Cells], Cells]) -> list[Split]:
    """Each record's, on the cells that all of them have split."""
    lead = records[0]
    if not lead.split or any(own.split.keys() != lead.split.keys() for own in records):
        return []
    by_cause = [paired(*(chosen(own.split[cause]) for own in records)) for cause in lead.split]
    found = []
    for parts in zip(*by_cause, strict=True):
        whole = sum(parts[1:], parts[0])
        about = whole, lead.attributes.ratings
        effects = (part_of(str(lead.scale.metric), own, *about) for own in (*parts, whole))
        found.append(dict(zip([*lead.split, TOTAL], effects, strict=True)))
    return found


def split(found: Record, feature: str | None = None) -> Split:
    """Empty if it was not split."""
    own = _splits([found], lambda cells: found.of_feature(cells, feature) if feature else cells)
    return own[0] if own else {}


def split_change(study: Analysis, case: Case) -> Split:
    if not study.comparisons.get(case) or case[0] in study.pools:
        return {}
    both = _splits([study.record(case), study.record((study.baseline.name, case[1]))], lambda c: c)
    return {cause: after - both[1][cause] for cause, after in both[0].items()} if both else {}


def clear(effects: Split) -> list[str]:
    """The causes whose effect and whose share are both clear of zero, the largest share first."""
    found = {cause: own / effects[TOTAL] for cause, own in effects.items() if cause != TOTAL}
    named = (
        c for c in found if effects[c].interval.excludes_zero and found[c].interval.excludes_zero
    )
    return sorted(named, key=lambda cause: -float(found[cause].value))


def sentence(effects: Split, found: Record, subject: str) -> str:
    """Names a cause only if its interval is clear of zero, and clears none for want of one."""
    if not effects:
        if found.design is Design.UNMATCHED:
            return "These texts also differ in what they say, so the effect need not be dialect."
        return "The effect was not split by cause. The setting run_controls asks for that."
    total, present = effects[TOTAL], [c for c, own in found.split.items() if own.values.any()]
    opening = f"On the {count(max(total.sizes), 'pair')} that were split, "
    # A strength of parts holds their noise, so it is never 0.
    is_noise = not found.scale.against and not found.metrics[str(found.scale.metric)].excludes_zero
    if is_noise or not total.interval.excludes_zero:
        return f"{opening}the {subject} is not clear of zero, so no cause can be named."
    named = clear(effects)
    parts = [f"{shares((effects[cause] / total).interval)} from {cause}" for cause in named]
    if len(present) == 1:
        return f"{opening}all of the {subject} comes from {present[0]}."
    text = f"no one kind of edit is shown to cause the {subject}"
    if parts:
        text = f"the {subject} comes {listing(parts)}"
        if effects[named[0]].value / total.value > 1.005:
            text += "; a share passes 100% where other edits pull the opposite way"
    sentences = [f"{opening}{text}."]
    if named and (unclear := [cause for cause in present if cause not in named]):
        points = [f"{c} ({share(float(effects[c].value / total.value))})" for c in unclear]
        sentences.append(f"Not clear of zero: {listing(points)}.")
    if absent := [cause for cause in found.split if cause not in present]:
        sentences.append(f"None comes from {' or '.join(absent)}.")
    return " ".join(sentences)
