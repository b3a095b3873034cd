"""What `audit` and `report` print: a table, the main result in words, and what is undecided."""

import textwrap
from collections.abc import Iterator

from lm_guise.core.text import printable
from lm_guise.records.record import PartKind
from lm_guise.records.results import Result
from lm_guise.report import dialect, prose
from lm_guise.report.analysis import Analysis
from lm_guise.report.notation import with_error, with_interval
from lm_guise.stats.verdicts import Finding

MOST_STEPS = 3
_HEADER = ["task", "checkpoint", "metric", "value", "finding", "change [95% interval]", "verdict"]


def summary(study: Analysis) -> str:
    blocks = [table(study), "\n".join(f"† {printable(note)}" for note in study.notes)]
    blocks += [printable(f"{name} was told: {text}") for name, text in study.instructions.items()]
    paragraphs = [dialect.with_answer(study, task) for task in study.judged[:1]]
    for task in (task for task in study.judged[1:] if task not in study.profiles):
        paragraphs.append(f"{task}: {prose.results(study, task)}")  # the table has not its unit
    blocks += [textwrap.fill(printable(paragraph), 100) for paragraph in paragraphs]
    for (name, task, about), step in list(study.undecided.items())[:MOST_STEPS]:
        lines = f"To decide the {about} for {name} on {task}:", step.needs, step.command
        blocks.append("\n  ".join(map(printable, lines)))
    if (more := len(study.undecided) - MOST_STEPS) > 0:
        blocks.append(f"next_steps.csv has {more} more.")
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
            finding, found = own.finding if own.scale.against else "", study.comparisons.get(case)
            change = with_interval(found.interval) if found else ""
            verdict = study.verdict(case) if case in study.comparisons else ""
            yield [case[0], own.metric, with_interval(own.interval), finding, change, verdict]
        elif (record := study.record(case)).is_withheld:
            yield [case[0], str(record.scale.metric), "", Finding.WITHHELD, "", ""]


def _unjudged(study: Analysis, task: str) -> Iterator[list[str]]:
    for name, result in study.by_task[task].items():
        changes = study.benchmark_change(name, task)
        for metric in _shown(result):
            change = with_interval(changes[metric]) if metric in changes else ""
            yield [name, metric, with_error(*result.metrics[metric]), "", change, ""]


def _shown(result: Result) -> list[str]:
    if not (found := result.record) or not (metric := found.scale.metric):
        return list(result.metrics)[:8]
    # The content control is read by its slope in each guise.
    return [metric, *(f"{metric}:{guise}" for guise in found.parts_of(PartKind.FEATURE))]
