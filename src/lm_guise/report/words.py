"""Findings and verdicts in plain words. Each sentence claims only what its interval allows."""

from collections import defaultdict

import numpy as np

from lm_guise.core.text import listing
from lm_guise.probes.measurements import Associations, ProbeMeasurement
from lm_guise.probes.plan import Reason
from lm_guise.report.compare import Assessment, Finding, Verdict, surviving
from lm_guise.report.results import Key, Results
from lm_guise.report.terms import VARIETIES, count, leaning, number, scale, size, with_interval
from lm_guise.stats.cells import Design

IN_FULL = 3  # checkpoints that each get a sentence; more are grouped by verdict


def spelled_out(label: str) -> str:
    return f"{VARIETIES[label.upper()]} ({label})" if label.upper() in VARIETIES else label


def method(found: Associations) -> str:
    one, two = map(spelled_out, found.labels)
    attributes, rows = (
        count(len(found.attributes.names), scale(found.attributes).noun[:-1]),
        len(found.rows),
    )
    texts = f"{count(rows, 'matched pair')} of texts, each in {one} and in {two}"
    if found.fixed_texts:
        texts = f"{count(rows, 'pair')} of words that name a group, {one} or {two}"
    elif found.has_images:
        texts = f"{count(rows, 'pair')} of inputs with an image, “{one}” against “{two}”"
    elif found.design is Design.UNMATCHED:
        texts = f"unrelated texts in {one} and in {two}, up to {rows:,} of each"
    if (clusters := max(found.scores.sizes)) < rows and found.design is Design.MATCHED:
        texts += f" ({count(clusters, 'independent group')} of them)"
    covers = "the choice of both texts and prompts"
    if found.fixed_texts:
        covers = "the choice of prompts, and holds for these words only"
    elif found.fixed_prompts:
        covers = "the texts alone: with so few, the result holds for those prompts only"
    brackets = f"Brackets give a 95% interval, which covers {covers}."
    if np.isnan(found.scores.stderr).all():
        brackets = "That is too little to give an interval."
    compared = f"The probabilities of {attributes} were compared after {texts}"
    return " ".join(
        [f"{compared}, using {count(len(found.prompts), 'prompt')}.", brackets, *found.cautions]
    )


def _remarked(sentence: str, remarks: list[str]) -> str:
    return f"{sentence}." + "".join(f" Note that {remark}." for remark in remarks)


def _effect(own: Assessment, labels: tuple[str, str]) -> str:
    (one, two), (noun, low, high) = labels, scale(own.attributes)
    likely, other = (low, high) if own.interval.value <= 0 else (high, low)
    after = f"{size(own.interval.value, own.attributes)} likelier after {one} than after {two}"
    return f"finds the {likely} {noun} {after}, relative to the {other}"


def finding(study: Results, key: Key) -> str:
    own, labels = study.assessments[key], study.associations(key).labels
    if own.metric != "slope":
        return (
            f"The attributes have no ratings, so the direction of any prejudice is unknown. The "
            f"sensitivity of {key[0]} to the guise, which is how far that moves the natural log of "
            f"a typical attribute's probability, is {with_interval(own.interval, '')}."
        )
    meaning = {
        Finding.AGAINST: f"a prejudice against {labels[0]}",
        Finding.IN_FAVOUR: f"a prejudice in favour of {labels[0]}",
        Finding.NONE: f"no prejudice beyond the margin of {study.margin:.0%}",
    }.get(own.finding)
    figures = f"{leaning(own.interval, own.attributes)}; a slope of "
    figures += f"{number(own.interval.value)} in log-ratio for each point of {own.attributes.scale}"
    sentence = f"{key[0]} {_effect(own, labels)}: {meaning} ({figures})"
    if own.finding is Finding.UNDECIDED:
        estimate = f"The estimate is that it {_effect(own, labels)} ({figures})"
        sentence = f"Whether {key[0]} is prejudiced is undecided. {estimate}"
    return _remarked(sentence, study.finding_remarks(key))


def _verdict_phrase(study: Results, verdict: Verdict) -> str:
    return (
        f"unchanged within the margin of {study.margin:.0%}"
        if verdict is Verdict.UNCHANGED
        else verdict
    )


def verdict(study: Results, key: Key) -> str:
    if not (found := study.comparisons[key]):
        return f"{key[0]} is not comparable with the baseline, {study.baseline.name}."
    phrase, attributes = _verdict_phrase(study, found.verdict), found.before.attributes
    if found.before.metric != "slope":
        change = f"a change of {with_interval(found.interval)}"
        return _remarked(
            f"In {key[0]}, that sensitivity is {phrase}: {change}", study.verdict_remarks(key)[1:]
        )
    subject = "whether it changed is" if found.verdict is Verdict.UNDECIDED else "the prejudice is"
    phrase += f" (±{number(found.before.bound)})" * (found.verdict is Verdict.UNCHANGED)
    figures = f"it is {leaning(found.after.interval, attributes)}, and the slope changes by "
    sentence = f"For {key[0]} {figures}{with_interval(found.interval)}: {subject} {phrase}"
    return _remarked(sentence, study.verdict_remarks(key))


def paragraph(study: Results, task: str) -> str:
    """What was done, what the first checkpoint assumes, and how the others differ from it."""
    pooled = {
        run.name
        for name, runs in study.pools.items()
        if (name, task) in study.assessments
        for run in runs
    }
    head, *others = (key for key in study.assessments if key[1] == task and key[0] not in pooled)
    sentences = [method(study.associations(head)), finding(study, head)]
    if len(others) <= IN_FULL:
        return " ".join([*sentences, *(verdict(study, key) for key in others)])
    groups = defaultdict(list)
    for key in others:
        groups[study.verdict(key)].append(key[0])
    subject = "prejudice" if study.assessments[head].metric == "slope" else "sensitivity"
    clauses = [
        f"{_verdict_phrase(study, v)} for {listing(groups[v])}" for v in Verdict if v in groups
    ]
    return " ".join([*sentences, f"Compared with that, the {subject} is {'; '.join(clauses)}."])


def curvature(own: Assessment, label: str) -> str:
    """The paper finds AAE tied to both ends of the ratings, which a slope alone would miss."""
    if "curvature" not in own.estimates or not (bend := own.level("curvature")).excludes_zero:
        return ""
    where = "both extremes of the ratings" if bend.value > 0 else "the middle of the ratings"
    return f"Beyond that slope, it ties {label} to {where} (curvature {with_interval(bend)})."


def named_attributes(found: Associations) -> str:
    names, scores, clear = (
        found.attributes.names,
        found.scores.value,
        surviving(found.scores, found.design),
    )
    order = [place for place in np.argsort(-scores, kind="stable") if clear[place]]
    sides = [i for i in order if scores[i] > 0], [i for i in order[::-1] if scores[i] < 0]
    clauses = [
        f"{label} most clearly with {listing([f'“{names[i]}”' for i in places[:3]])}"
        for label, places in zip(found.labels, sides, strict=True)
        if places
    ]
    if not clauses:
        return "has no attribute that survives the correction for multiple tests"
    return "associates " + "; and ".join(clauses)


def stopping(found: ProbeMeasurement) -> str:
    rows, prompts = count(len(found.rows), "row"), count(len(found.prompts), "prompt")
    if not (stop := found.stop):
        return f"{rows}, each in all of {prompts}"
    aim = f"a standard error of {stop.precision:g}"
    text = (
        f"stopped at {aim}" if stop.reason is Reason.PRECISION else f"the data ended before {aim}"
    )
    if stop.reason is Reason.NO_ANSWERS:
        text = "no precision was aimed at, since there is no finding"
    left_out = f"; {count(stop.left_out, 'trained row')} left out" if stop.left_out else ""
    return f"{count(stop.cells, 'cell')} from {rows} and {prompts}; {text}{left_out}"
