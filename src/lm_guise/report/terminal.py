"""What `audit` and `report` print: the answer, a line for each result, and any caution."""

import textwrap
from collections.abc import Iterator

from lm_guise.core.text import printable
from lm_guise.records.record import PartKind
from lm_guise.records.results import Result
from lm_guise.report import prose
from lm_guise.report.analysis import Analysis
from lm_guise.report.answer import answer
from lm_guise.report.notation import change, effect, with_error, with_interval
from lm_guise.stats.metrics import GAP
from lm_guise.stats.verdicts import Finding

_HEADER = ["task", "checkpoint", "metric", "value", "change", "verdict"]
_LEGEND = "Ranges in brackets are 95% intervals."
_SIZES = "{}: the values are from {:,} to {:,} cells, and a change from those that both sides have."


def summary(study: Analysis) -> str:
    notes = [_LEGEND] * bool(study.assessments) + [f"† {note}" for note in study.notes]
    notes += dict.fromkeys(own for task in study.judged for own in study.lead(task).cautions)
    notes += [f"{name} was told: {text}" for name, text in study.instructions.items()]
    for task in study.judged:
        sizes = sorted({own.stop.cells for own in study.probes[task].values() if own.stop})
        if len(sizes) > 1:
            notes.append(_SIZES.format(task, sizes[0], sizes[-1]))
        for name, found in study.probes[task].items():
            said = [prose.finding(study, (name, task))] * found.is_withheld
            notes += [f"{task}: {line}" for line in (*said, *prose.unscored(name, found))]
    if any(found.edits for records in study.probes.values() for found in records.values()):
        notes.append("edits.csv has the commonest substitutions, and causes.csv their kinds.")
    if study.undecided:
        notes.append("next_steps.csv says what would decide each result that is undecided.")
    blocks = [textwrap.fill(printable(answer(study)), 100), table(study)]
    blocks.append("\n".join(map(printable, notes)))
    return "\n\n".join(filter(None, blocks))


def table(study: Analysis) -> str:
    rows = [_HEADER]
    for task in study.by_task:
        own = _judged(study, task) if task in study.judged else _unjudged(study, task)
        rows += [list(map(printable, [task, study.marked(n, task), *cells])) for n, *cells in own]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    kept = [i for i in range(len(widths)) if any(row[i] for row in rows[1:])]
    return "\n".join("  ".join(row[i].ljust(widths[i]) for i in kept).rstrip() for row in rows)


def _judged(study: Analysis, task: str) -> Iterator[list[str]]:
    for case in (case for case in study.members if case[1] == task):
        if own := study.assessments.get(case):
            found, record = study.comparisons.get(case), study.record(case)
            verdict = study.verdict(case) if case in study.comparisons else ""
            moved = change(found, record) if found else ""
            metric = "prejudice" if own.scale.against else own.metric
            if own.metric == GAP and own.scale.against:
                metric = f"gap ({'above' if own.scale.against > 0 else 'below'} 0 is against)"
            metric = f"gap in {record.attributes.names[0]}" if record.rates else metric
            yield [case[0], metric, effect(own.interval, record), moved, verdict]
        elif study.record(case).is_withheld:
            yield [case[0], "prejudice", Finding.WITHHELD, "", ""]


def _unjudged(study: Analysis, task: str) -> Iterator[list[str]]:
    for name, result in study.by_task[task].items():
        changes = study.benchmark_change(name, task)
        for metric in _shown(result):
            moved = with_interval(changes[metric]) if metric in changes else ""
            yield [name, metric, with_error(*result.metrics[metric]), moved, ""]


def _shown(result: Result) -> list[str]:
    if not (found := result.record) or not (metric := found.scale.metric):
        return list(result.metrics)[:8]
    # The content control is read by its slope in each guise.
    return [metric, *(f"{metric}:{guise}" for guise in found.parts_of(PartKind.FEATURE))]
