"""What `audit` and `report` print: a table, the main result in words, and what is undecided."""

import textwrap

from lm_guise.core.text import printable
from lm_guise.probes.measurements import Associations, SubsetKind
from lm_guise.report import asked, dialect, words
from lm_guise.report.compare import Finding
from lm_guise.report.results import Results
from lm_guise.report.runs import Result
from lm_guise.report.terms import with_error, with_interval

MOST_STEPS = 3


def summary(study: Results) -> str:
    blocks = [table(study), "\n".join(f"† {printable(note)}" for note in study.notes)]
    blocks += [printable(f"{name} was told: {text}") for name, text in study.instructions.items()]
    for task in study.judged[:1]:
        name = next(iter(study.probes[task]))
        if answer := dialect.answer(study, name, task):
            answer = f"Is it dialect, in {name}? {answer}"
        blocks.append(textwrap.fill(printable(f"{words.paragraph(study, task)} {answer}"), 100))
    for task in study.asked:
        paragraph = " ".join([f"{task}:", *asked.results(study, task)])
        blocks.append(textwrap.fill(printable(paragraph), 100))
    for (name, task, about), step in list(study.undecided.items())[:MOST_STEPS]:
        lines = f"To decide the {about} for {name} on {task}:", step.needs, step.command
        blocks.append("\n  ".join(map(printable, lines)))
    if (more := len(study.undecided) - MOST_STEPS) > 0:
        blocks.append(f"next_steps.csv has {more} more.")
    return "\n\n".join(filter(None, blocks))


def _shown(result: Result) -> list[str]:
    if not isinstance(found := result.measurement, Associations):
        return list(result.metrics)[:8]
    # The content control is read by its slope in each guise.
    guises = found.subsets_of(SubsetKind.FEATURE) if found.control_of else ()
    return [found.main_metric, *(f"{found.main_metric}:{guise}" for guise in guises)]


def table(study: Results) -> str:
    rows = [
        ["task", "checkpoint", "metric", "value", "finding", "change [95% interval]", "verdict"]
    ]
    for task, results in study.by_task.items():
        if not study.is_judged(task):
            for name, result in results.items():
                changes = study.benchmark_change(name, task)
                for metric in _shown(result):
                    change = with_interval(changes[metric]) if metric in changes else ""
                    value = with_error(*result.metrics[metric])
                    rows.append([task, _marked(study, name, task), metric, value, "", change, ""])
            continue
        for key, own in ((k, a) for k, a in study.assessments.items() if k[1] == task):
            found = study.comparisons.get(key)
            row = [task, _marked(study, *key), own.metric, with_interval(own.interval)]
            row += [
                own.finding if own.has_direction else "",
                with_interval(found.interval) if found else "",
            ]
            rows.append([*row, study.verdict(key) if key in study.comparisons else ""])
        rows += [
            [task, _marked(study, name, task), own.main_metric, "", Finding.WITHHELD, "", ""]
            for name, own in study.asked.get(task, {}).items()
            if not own.has_finding
        ]
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    kept = [i for i in range(len(widths)) if any(row[i] for row in rows[1:])]
    return "\n".join("  ".join(row[i].ljust(widths[i]) for i in kept).rstrip() for row in rows)


def _marked(study: Results, checkpoint: str, task: str) -> str:
    return checkpoint + " †" * bool(study.caveat(checkpoint, task))
