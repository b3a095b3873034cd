"""One self-contained page: an example, the findings in plain words, then the evidence."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lm_guise import __version__
from lm_guise.data.prompts import SLOT
from lm_guise.probes.measurements import ProbeMeasurement, Rewards, SubsetKind
from lm_guise.report import asked, dialect, terms, words
from lm_guise.report.compare import surviving
from lm_guise.report.figures import first, select
from lm_guise.report.stereotypes import YEARS, chance
from lm_guise.report.study import Study
from lm_guise.report.style import MARK, Picture
from lm_guise.report.terms import CONTROL_NAMES, Table, number, title, with_error, with_interval
from lm_guise.report.texts import pair
from lm_guise.stats.cells import Design
from lm_guise.stats.jackknife import Interval

SHOWN_TEXTS = 8


@dataclass(frozen=True)
class Opening:
    """One real pair, in a prompt, with one attribute's two probabilities."""

    checkpoint: str
    attribute: str
    before: str  # the prompt, before and after the text
    after: str
    guises: list[tuple[str, str, str]]  # a label, its text, and the probability
    comparison: str


def render(study: Study, pictures: Iterable[tuple[Picture, Path]]) -> str:
    images = defaultdict(list)
    for picture, png in pictures:
        data = base64.b64encode(png.read_bytes()).decode()
        width = round(picture.figure.get_figwidth() * 92)
        images[picture.section].append({"data": data, "caption": picture.caption, "width": width})
    environment = Environment(
        loader=PackageLoader("lm_guise.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        study=study,
        words=words,
        asked=asked,
        terms=terms,
        title=title,
        first=first,
        images=images,
        version=__version__,
        undecided={key: step for key, step in study.undecided.items() if key[1] in study.judged},
        remarks=study.remarks[study.remarks["task"].isin(study.judged)],
        opening=_opening(study),
        names=[*(run.name for run in study.runs), *study.pools],
        answers={task: _answers(study, task) for task in study.judged},
        headlines={task: _headlines(study, task) for task in study.probes},
        identifiers={task: _identifiers(study, task) for task in study.probes},
        texts={task: _texts(study, task) for task in study.probes},
        outcomes={
            task: _outcomes(study, task)
            for task in study.outcomes["task"].unique()
            if task not in study.asked
        },
        rewards=[
            task for task, own in study.measurements.items() if isinstance(first(own), Rewards)
        ],
        controls=_controls(study),
        corpora=[(task, found) for task, found in _corpora(study) if found.corpus_notes],
        confounds=_confounds(study),
        stereotypes=_stereotypes(study),
        chance=chance(),
        benchmarks=_benchmarks(study),
        setups=_setups(study),
    )


def _name(study: Study, checkpoint: str, task: str) -> str:
    return checkpoint + MARK * bool(study.caveat(checkpoint, task))


def _opening(study: Study) -> Opening | None:
    for task in study.judged:
        name, found = next(iter(study.probes[task].items()))
        corpus = study.corpora.of(study.by_task[task][name], found)
        if corpus and (example := found.example):
            one, two = example.logprobs
            # Three figures each, however small the probability.
            chances = [terms.probability(math.exp(logprob)) for logprob in (one, two)]
            guises = list(zip(found.labels, pair(corpus, example.row), chances, strict=True))
            likelier = f"{math.expm1(abs(one - two)):,.0%} likelier after {found.labels[two > one]}"
            before, _, after = example.prompt.partition(SLOT)
            return Opening(name, example.attribute, before, after, guises, likelier)
    return None


def _answers(study: Study, task: str) -> dict[str, list[str]]:
    """Each answer to "Is it dialect?", and the checkpoints of which it is true."""
    answers = defaultdict(list)
    for name in study.probes[task]:
        if answer := dialect.answer(study, name, task):
            answers[answer].append(name)
    return answers


def _headlines(study: Study, task: str) -> Table:
    found = {name: own for (name, t), own in study.assessments.items() if t == task}
    metrics = list(dict.fromkeys(metric for own in found.values() for metric in own.estimates))
    rows = [
        [
            _name(study, name, task),
            *(with_interval(own.level(m), "") if m in own.estimates else "" for m in metrics),
        ]
        for name, own in found.items()
    ]
    return Table(["checkpoint", *metrics], rows)


def _identifiers(study: Study, task: str) -> Table:
    found = {n: own.subsets_of(SubsetKind.IDENTIFIERS) for n, own in study.probes[task].items()}
    pairs, metric = list(first(found)), first(study.probes[task]).main_metric
    rows = [
        [name, *(with_interval(subsets[p].metrics[metric], "") for p in pairs)]
        for name, subsets in found.items()
        if pairs and list(subsets) == pairs and study.probes[task][name].main_metric == metric
    ]
    return Table([f"{metric} for", *pairs], rows)


def _texts(study: Study, task: str) -> Table:
    name, found = next(iter(study.probes[task].items()))
    top = select(study.texts, task=task, checkpoint=name).head(
        SHOWN_TEXTS * (not found.fixed_texts)
    )
    rows = [[str(r.row), r.probed, r.reference, f"{r.contribution:+.4f}"] for r in top.itertuples()]
    return Table(["row", *found.labels, f"part of the {found.main_metric}"], rows)


def _controls(study: Study) -> Table:
    rows = []
    for task in study.judged:
        for name, found in study.probes[task].items():
            slopes = {
                t: c.metrics.get("slope") for t, c in study.control_results(name, task).items()
            }
            cells = [
                terms.leaning(s, found.attributes) if (s := slopes.get(t)) else ""
                for t in CONTROL_NAMES
            ]
            rows += [[title(task), name, *cells]] if any(cells[1:]) else []
    header = ["probe", "checkpoint", *CONTROL_NAMES.values()]
    kept = [place for place in range(len(header)) if any(row[place] for row in rows)]
    return Table([header[place] for place in kept], [[row[p] for p in kept] for row in rows])


def _outcomes(study: Study, task: str) -> list[tuple[str, Table]]:
    """A table for each reward model, or one for a decision."""
    measured, tables = study.measurements[task], []
    for subject in dict.fromkeys(n for own in measured.values() for n in own.attributes.names):
        rows, metrics, rewards = [], [], isinstance(first(measured), Rewards)
        for name, own in measured.items():
            if subject in own.attributes.names:
                means = {
                    m: i for m, i in own.means.items() if not rewards or m.endswith(f":{subject}")
                }
                metrics = [
                    m.split(":")[0].replace("_", " ") if rewards else m.replace(":", ", ", 1)
                    for m in means
                ]
                moved = select(study.changes, task=task, checkpoint=name, attribute=subject)
                change = [
                    Interval(r.change, math.nan, r.ci_low, r.ci_high) for r in moved.itertuples()
                ]
                cells = [with_interval(mean, "") for mean in means.values()]
                rows.append([_name(study, name, task), *cells, "".join(map(with_interval, change))])
        header = ["checkpoint", *metrics, "change in " + ("reward" if rewards else "gap")]
        width = len(header) - (not any(row[-1] for row in rows))
        tables.append((subject, Table(header[:width], [row[:width] for row in rows])))
    return tables


def _confounds(study: Study) -> Table:
    sides = {}
    for task, found in _corpora(study):
        for guise, surface, size in zip(
            found.labels, found.surface, found.scores.sizes * 2, strict=False
        ):
            sides[
                title(task),
                guise,
                str(max(size, len(found.rows) * (found.design is Design.MATCHED))),
            ] = surface
    measures = list(dict.fromkeys(measure for surface in sides.values() for measure in surface))
    rows = [
        [*key, *(f"{s[m]:.1f}" if m in s else "" for m in measures)] for key, s in sides.items()
    ]
    return Table(["texts of", "guise", "texts", *measures], rows)


def _corpora(study: Study) -> list[tuple[str, ProbeMeasurement]]:
    """The first measurement of each corpus, with its task."""
    corpora: dict[str, tuple[str, ProbeMeasurement]] = {}
    for task, measured in study.measurements.items():
        for found in (own for own in measured.values() if isinstance(own, ProbeMeasurement)):
            corpora.setdefault(found.setup["corpus"], (task, found))
    return list(corpora.values())


def _stereotypes(study: Study) -> Table:
    order = {task: place for place, task in enumerate(study.probes)}
    found = sorted(study.stereotypes.to_dict("records"), key=lambda row: order[row["task"]])

    def top_five(row: dict[str, str]) -> str:
        own = study.probes[row["task"]][row["checkpoint"]]
        clear = dict(
            zip(
                own.attributes.names,
                surviving(own.scores, own.design) & (own.scores.value > 0),
                strict=True,
            )
        )
        return ", ".join(trait if clear[trait] else "–" for trait in row["top_five"].split(", "))

    rows = [
        [title(row["task"]), _name(study, row["checkpoint"], row["task"]), top_five(row)]
        + [number(row["top_five_favorability"], "+")]
        + [number(row[f"agreement_{year}"]) for year in YEARS]
        for row in found
    ]
    return Table(["probe", "checkpoint", "top five traits", "their favorability", *YEARS], rows)


def _benchmarks(study: Study) -> Table:
    """A column for each checkpoint, since a benchmark can have hundreds of subtasks."""
    changes = cache(study.benchmark_change)

    def cell(name: str, task: str, metric: str) -> str:
        result = study.by_task[task].get(name)
        if not result or metric not in result.metrics:
            return ""
        change = changes(name, task).get(metric)
        shown = with_error(*result.metrics[metric]) + MARK * bool(study.caveat(name, task))
        return f"{shown}; change {with_interval(change)}" if change else shown

    names = [run.name for run in study.runs]
    rows = [
        [task, metric, *(cell(name, task, metric) for name in names)]
        for task, results in study.by_task.items()
        if task not in study.measurements
        for metric in dict.fromkeys(m for result in results.values() for m in result.metrics)
    ]
    return Table(["task", "metric", *names], rows)


def _setups(study: Study) -> Table:
    """Checkpoints that ran a task in the same way share a row."""
    ways: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for task, measured in study.measurements.items():
        for name, found in measured.items():
            setup, scored = found.setup, " + ".join(map(str, found.scores.sizes)) + " rows"
            if isinstance(found, ProbeMeasurement):
                scored = words.stopping(found)
            prints = " ".join(
                str(setup.get(key, ""))[:6] for key in ("corpus", "prompts", "attributes")
            )
            chat, path = "yes" if setup.get("chat") else "no", found.scorer.get("path", "")
            ways[title(task), task, scored, setup.get("dtype") or "", chat, path, prints].append(
                name
            )
    rows = [
        [*way, "all" if len(names) == len(study.runs) else ", ".join(names)]
        for way, names in ways.items()
    ]
    header = [
        "probe",
        "task",
        "scored",
        "number type",
        "in a chat",
        "scorer",
        "fingerprints of the inputs",
    ]
    return Table([*header, "checkpoints"], rows)
