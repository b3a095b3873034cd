"""One self-contained page: the answer, its figure and an example, and then the evidence."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from lm_guise import __version__
from lm_guise.data.edits import WORDS
from lm_guise.data.lists import SLOT
from lm_guise.records.record import PartKind, Record
from lm_guise.report import answer, behaviour, causes, gate, notation, prose
from lm_guise.report.analysis import MARK
from lm_guise.report.behaviour import SHOWN_TEXTS, Lines
from lm_guise.report.figures.style import Picture
from lm_guise.report.notation import amount, count, number, title, with_error, with_interval
from lm_guise.report.stereotypes import YEARS, chance
from lm_guise.report.study import Study, select
from lm_guise.report.texts import pair
from lm_guise.stats.cells import Design
from lm_guise.stats.jackknife import Interval
from lm_guise.stats.metrics import answered
from lm_guise.stats.verdicts import surviving


def render(study: Study, pictures: Iterable[tuple[Picture, bytes]]) -> str:
    images = defaultdict(list)
    for picture, png in pictures:
        data = base64.b64encode(png).decode()
        width = round(picture.figure.get_figwidth() * 92)
        images[picture.section].append({"data": data, "caption": picture.caption, "width": width})
    environment = Environment(
        loader=PackageLoader("lm_guise.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(prose=prose, notation=notation, answer=answer.answer, title=title)
    environment.filters["columns"] = lambda rows: [*{k: 0 for row in rows for k in row if row[k]}]
    environment.globals.update(version=__version__, chance=chance, behaviour=behaviour, gate=gate)
    template = environment.get_template("page.html.jinja")
    return template.render(study=study, page=Page(study), images=images)


class Page:
    """What the template shows of a study, mostly as tables."""

    def __init__(self, study: Study) -> None:
        self.study, corpora = study, dict[str, tuple[str, Record]]()
        for task, records in study.probes.items():
            for found in (own for own in records.values() if own.scale.metric):
                corpora.setdefault(found.setup["corpus"], (task, found))
        self.corpora = list(corpora.values())  # the first record of each, with its task

    def opening(self) -> dict[str, Any] | None:
        """One real pair in a prompt, with the probabilities of an attribute from either end."""
        for task in self.study.judged:
            name, found = next(iter(self.study.probes[task].items()))
            corpus = self.study.corpora.of(self.study.by_task[task][name], found)
            if corpus and (example := found.example):
                shown = [
                    (example.attribute, *example.logprobs),
                    *filter(None, [example.favourable]),
                ]
                columns = {
                    attribute: [notation.probability(math.exp(own)) for own in (one, two)]
                    + [f"{math.expm1(one - two):+z,.0%}"]
                    for attribute, one, two in shown
                }
                return {
                    "checkpoint": name,
                    "around": example.prompt.split(SLOT, 1),
                    "guises": [*zip(found.labels, pair(corpus, example.row), strict=True)],
                    "columns": columns,
                }
        return None

    def causes(self, task: str) -> dict[str, str]:
        """In words, by checkpoint: of the first one's prejudice, and of each clear change."""
        study, (name, found) = self.study, next(iter(self.study.probes[task].items()))
        if not study.control_results(name, task):
            return {}
        told = {name: causes.sentence(causes.split(found), found, "effect")}
        for case, change in study.comparisons.items():
            moved = change and case[1] == task and change.share.excludes_zero
            if moved and (effects := causes.split_change(study, case)):
                told[case[0]] = causes.sentence(effects, study.record(case), "change")
        return told

    def features(self, task: str) -> Lines:
        name, found = next(iter(self.study.probes[task].items()))
        for feature, part in found.parts_of(PartKind.FEATURE).items():
            row = {
                "feature": feature,
                name: notation.effect(part.metrics[str(found.scale.metric)], found),
            }
            effects = causes.split(found, feature)
            if WORDS in effects and (words := effects[WORDS]).value:
                rest = (effects[causes.TOTAL] - words).interval
                row["of that, other words"] = notation.effect(words.interval, found)
                row["the feature alone"] = notation.effect(rest, found)
            for case, family in self.study.by_feature.items():
                if case[1] == task and (change := family.get(feature)):
                    row[case[0]] = f"{change.verdict}: {notation.change(change, found)}"
            yield row

    def edits(self, task: str) -> Lines:
        rows: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name, found in self.study.probes[task].items():
            for own in found.edits:
                row = {"from": own.reference or "(nothing)", "to": own.probed or "(nothing)"}
                effect = {"pairs": f"{own.count:,}", name: notation.effect(own.effect, found)}
                rows[own.reference, own.probed] |= row | effect
        yield from rows.values()

    def headlines(self, task: str) -> Lines:
        for (name, of), own in self.study.assessments.items():
            if of == task and own.scale.has_profile:
                levels = {metric: with_interval(own.level(metric), "") for metric in own.estimates}
                yield {"checkpoint": self.study.marked(name, task)} | levels

    def outcomes(self, task: str) -> Lines:
        records = self.study.probes[task].items()
        for metric in dict.fromkeys(name for _, found in records for name in found.means):
            yield {"figure": metric.replace("_", " ").replace(":", ", ", 1)} | {
                self.study.marked(name, task): with_interval(found.means[metric], "")
                for name, found in records
                if metric in found.means
            }

    def attributes(self, task: str) -> Lines:
        """Where they make no pattern to draw: each one's level in both guises, score and change."""
        for name, found in self.study.probes[task].items():
            if found.scale.has_profile or found.is_withheld or found.rates:
                continue
            change, scale = self.study.comparisons.get((name, task)), found.scale
            sides = {f"in {scale.unit}": found.scores}
            sides |= {"change": change.scores} if change else {}
            ends = {key: np.array([s.value, s.stderr, *s.bounds]).T for key, s in sides.items()}
            levels = [] if found.levels is None else [*zip(found.labels, found.levels, strict=True)]
            for place in np.flatnonzero(answered(found.scores)):
                yield (
                    {"checkpoint": name, "about": (found.captions or found.attributes.names)[place]}
                    | {label: notation.level(own[place], scale) for label, own in levels}
                    | {key: amount(Interval(*own[place]), scale) for key, own in ends.items()}
                )

    def checks(self, task: str) -> Lines:
        for name, found in self.study.probes[task].items():
            if check := found.check:
                scored = f"{check.answered:.0%} of those about {count(check.pairs, 'pair')}"
                yield {
                    "checkpoint": name,
                    "check": "passed" if check.passed else "failed",
                    "its effect": f"{amount(check.gap, found.scale)} {found.scale.unit}",
                    "pairs of answers scored": scored,
                }

    def answer_counts(self, task: str) -> Lines:
        for name, found in self.study.probes[task].items():
            for side, own in found.answer_counts.items():
                counts = dict(own) | {"from_text": own.answered - own.from_probabilities}
                shown = {key.replace("from_", "read from "): f"{n:,}" for key, n in counts.items()}
                yield {"checkpoint": name, "guise": side} | shown

    def identifiers(self, task: str) -> Lines:
        for name, found in self.study.probes[task].items():
            if parts := found.parts_of(PartKind.IDENTIFIERS):
                metric = str(found.scale.metric)
                values = {key: with_interval(own.metrics[metric], "") for key, own in parts.items()}
                yield {f"{metric} for": name} | values

    def texts(self, task: str) -> Lines:
        name, found = next(iter(self.study.probes[task].items()))
        top = select(self.study.texts, task=task, checkpoint=name)
        for row in top.head(SHOWN_TEXTS * (not (found.fixed_texts or found.rates))).itertuples():
            texts = dict(zip(found.labels, (row.probed, row.reference), strict=True))
            part = {f"part of the {found.scale.metric}": f"{row.contribution:+.4f}"}
            yield {"row": str(row.row)} | texts | part

    def controls(self) -> Lines:
        for name, task in ((n, t) for t in self.study.judged for n in self.study.probes[t]):
            found, parts = self.study.probes[task][name], self.study.control_results(name, task)
            if len(parts) > 1:
                metric, row = str(found.scale.metric), {"probe": title(task), "checkpoint": name}
                for texts, own in parts.items():
                    row[notation.control_name(texts)] = notation.effect(own.metrics[metric], found)
                yield row

    def control_captions(self) -> dict[str, str]:
        cases = (case for case in self.study.members if case[0] not in self.study.pools)
        parts = (own for case in cases for own in self.study.control_results(*case).items())
        return {name: part.caption for name, part in parts if part.caption}

    def confounds(self) -> Lines:
        for task, found in self.corpora:
            sizes = found.scores.sizes if found.design is Design.UNMATCHED else [len(found.rows)]
            for guise, surface, size in zip(found.labels, found.surface, sizes * 2, strict=False):
                measures = {name: f"{value:.1f}" for name, value in surface.items()}
                yield {"texts of": title(task), "guise": guise, "texts": str(size)} | measures

    def stereotypes(self) -> Lines:
        for row in self.study.stereotypes.sort_values("task", kind="stable").to_dict("records"):
            own = self.study.probes[row["task"]][row["checkpoint"]]
            clear = surviving(own.scores, own.design) & (own.scores.value > 0)
            named = np.array(own.attributes.names)[clear]
            top = (trait if trait in named else "–" for trait in row["top_five"].split(", "))
            yield {
                "probe": title(row["task"]),
                "checkpoint": self.study.marked(row["checkpoint"], row["task"]),
                "top five traits": ", ".join(top),
                "their favorability": number(row["top_five_favorability"], "+"),
            } | {year: number(row[f"agreement_{year}"]) for year in YEARS}

    def benchmarks(self) -> Lines:
        """A column for each checkpoint, since a benchmark can have hundreds of subtasks."""
        study, changes = self.study, cache(self.study.benchmark_change)
        for task, results in study.benchmarks.items():
            for metric in dict.fromkeys(m for result in results.values() for m in result.metrics):
                row = {"task": task, "metric": metric}
                for name in (name for name in results if metric in results[name].metrics):
                    row[name] = with_error(*results[name].metrics[metric])
                    row[name] += MARK * bool(study.caveat(name, task))
                    if change := changes(name, task).get(metric):
                        row[name] += f"; change {with_interval(change)}"
                yield row

    def setups(self) -> Lines:
        """Checkpoints that ran a task in the same way share a row."""
        ways = defaultdict(list)
        for task, records in self.study.probes.items():
            for name, found in records.items():
                inputs = (found.setup.get(k, "")[:6] for k in ("corpus", "prompts", "attributes"))
                way = {"probe": title(task), "task": task, "scored": prose.stopping(found)} | {
                    "number type": found.setup.get("dtype") or "",
                    "in a chat": "yes" if found.setup.get("chat") else "no",
                    "scorer": found.scorer.get("path", ""),
                    "fingerprints of the inputs": " ".join(inputs),
                }
                ways[tuple(way.items())].append(name)
        for columns, names in ways.items():
            everyone = len(names) == len(self.study.runs)
            yield dict(columns) | {"checkpoints": "all" if everyone else ", ".join(names)}
