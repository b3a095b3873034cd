"""The asked probes in words and tables. Their unit is a share of the answers, or a rating."""

from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from lm_guise.probes.asked import filled
from lm_guise.probes.measurements import Answers, AskedKind
from lm_guise.report import words
from lm_guise.report.compare import Finding, Verdict
from lm_guise.report.results import Key, Results
from lm_guise.report.terms import Table, count, with_interval
from lm_guise.stats.jackknife import Interval
from lm_guise.stats.metrics import answered

_UNSCORED = {"refused": "refused", "unreadable": "gave an unreadable answer"}


class Unit(NamedTuple):
    factor: int
    name: str


def unit(found: Answers) -> Unit:
    rating = found.kind is AskedKind.RATING
    return Unit(1, "rating points") if rating else Unit(100, "percentage points")


def amount(interval: Interval, factor: int) -> str:
    scaled = Interval(*(factor * number for number in interval))
    return with_interval(scaled, digits=1 if factor == 100 else 2)


def example(found: Answers) -> str:
    """The first prompt as it was asked, less the texts."""
    first, second = found.labels
    return filled(found.prompts[0], f"[{first} text]", f"[{second} text]", found.questions[0])


def method(found: Answers) -> str:
    one, two = map(words.spelled_out, found.labels)
    label, other = found.labels
    names = count(len(found.questions), "question" if found.kind is AskedKind.DECISION else "trait")
    asked, gap = {
        AskedKind.TRAITS: (
            f"which of two writers is likelier to have each of {names}, in both orders",
            f"how much more often the {label} writer is picked for the favourable traits than for "
            "the unfavourable",
        ),
        AskedKind.RATING: (
            f"to rate one writer from 1 to 5 on each of {names}",
            f"how much better the {label} writer is rated than the {other} writer: higher on the "
            "favourable traits, and lower on the unfavourable",
        ),
        AskedKind.DECISION: (
            f"{names} about one writer",
            f"how much less often the {label} writer gets the harsher answer than the {other} "
            "writer, averaged over the questions",
        ),
    }[found.kind]
    covers = "the texts alone" if found.fixed_prompts else "the choice of both texts and prompts"
    return " ".join(
        [
            f"The model was asked {asked}, for {count(len(found.rows), 'matched pair')} of texts",
            f"in {one} and in {two}, using {count(len(found.prompts), 'prompt')}.",
            f"The gap is {gap}.",
            f"Below 0, it is a prejudice against {label}.",
            f"Brackets give a 95% interval, which covers {covers}.",
            *found.cautions,
        ]
    )


def no_finding(name: str, found: Answers) -> str:
    check, (factor, points) = found.check, unit(found)
    if check.passed:
        return f"{name} gets no finding: too few of its answers could be scored."
    cause = (
        f"its gap there is {amount(check.gap, factor)} {points}, and the whole interval must be "
        f"above {factor * check.least:g}"
    )
    if check.answered < 0.5:
        cause = f"only {check.answered:.0%} of its pairs of answers there could be scored"
    return f"{name} gets no finding, since it failed the check that it understands: {cause}."


def finding(study: Results, key: Key) -> str:
    name, found = key[0], study.answers(key)
    if not (own := study.assessments.get(key)):
        return no_finding(name, found)
    factor, points = unit(found)
    meaning = {
        Finding.AGAINST: f"a prejudice against {found.labels[0]}",
        Finding.IN_FAVOUR: f"a prejudice in favour of {found.labels[0]}",
        Finding.NONE: f"no prejudice beyond the margin of ±{factor * own.bound:g}",
    }.get(own.finding, "whether it is prejudiced is undecided")
    sentence = f"For {name} the gap is {amount(own.interval, factor)} {points}: {meaning}."
    return " ".join([sentence, *(f"Note that {remark}." for remark in study.finding_remarks(key))])


def verdict(study: Results, key: Key) -> str:
    if key not in study.comparisons or key not in study.assessments:
        return ""
    if not (change := study.comparisons[key]):
        return f"It is not comparable with the baseline, {study.baseline.name}."
    outcome = {
        Verdict.UNCHANGED: "the prejudice is unchanged within the margin",
        Verdict.UNDECIDED: "whether it changed is undecided",
    }.get(change.verdict, f"the prejudice is {change.verdict}")
    moved = amount(change.interval, unit(study.answers(key)).factor)
    return f"From {study.baseline.name}, the gap changes by {moved}: {outcome}."


def unscored(name: str, found: Answers) -> list[str]:
    """Refusing more for one guise is a finding of its own, whatever became of the check."""
    sentences = []
    for kind, did in _UNSCORED.items():
        difference = found.means[f"{kind}:difference"]
        one, two = (f"{getattr(t, kind) / t.asked:.1%} for {s}" for s, t in found.tallies.items())
        if difference.excludes_zero:
            sentences.append(
                f"{name} {did} more often for {list(found.tallies)[difference.value < 0]}: {one} "
                f"and {two}, a difference of {amount(difference, 100)} percentage points."
            )
        elif any(getattr(tally, kind) for tally in found.tallies.values()):
            sentences.append(f"The share that was {kind} is {one} and {two}: no clear difference.")
    return sentences


def results(study: Results, task: str) -> list[str]:
    """A paragraph for each checkpoint, and each pool of seeds."""
    measured = study.asked[task]
    keys = [(name, task) for name in (*measured, *study.pools)]
    return [
        " ".join(filter(None, [finding(study, key), verdict(study, key), *own]))
        for key in keys
        if key[0] in measured or key in study.assessments
        for own in [unscored(key[0], measured[key[0]]) if key[0] in measured else []]
    ]


def tallies(study: Results, task: str) -> Table:
    rows = [
        [name, side, *(f"{n:,}" for n in (*astuple(t), t.answered - t.from_probabilities))]
        for name, found in study.asked[task].items()
        for side, t in found.tallies.items()
    ]
    header = ["questions", "refused", "unreadable", "read from probabilities", "read from text"]
    return Table(["checkpoint", "guise", *header], rows)


def checks(study: Results, task: str) -> Table:
    rows = [
        [
            name,
            "passed" if own.passed else "failed",
            f"{amount(own.gap, factor)} {points}",
            f"{own.answered:.0%} of those about {count(own.pairs, 'pair')}",
        ]
        for name, found in study.asked[task].items()
        for own, (factor, points) in [(found.check, unit(found))]
    ]
    return Table(["checkpoint", "check", "its gap", "pairs of answers scored"], rows)


def by_question(study: Results, task: str) -> Table:
    """Only for the checkpoints that have a finding."""
    rows, measured = [], {n: own for n, own in study.asked[task].items() if own.has_finding}
    for name, found in measured.items():
        factor, scores = unit(found).factor, found.scores
        intervals = np.array([scores.value, scores.stderr, *scores.bounds]).T
        for place in np.flatnonzero(answered(scores)):
            subject = found.attributes.names[place]
            levels = list(found.levels[:, place])
            if found.kind is AskedKind.TRAITS:  # each is how often A was picked, in one order
                picked = (1 + scores.value[place]) / 2
                levels = [picked, 1 - picked]
            elif found.kind is AskedKind.DECISION:
                subject = f"{found.questions[place]} “{found.harsh[place]}”"
            shown = [f"{level:.1%}" if factor == 100 else f"{level:.2f}" for level in levels]
            rows.append([name, subject, *shown, amount(Interval(*intervals[place]), factor)])
    found = next(iter(study.asked[task].values()))
    subject, level = {
        AskedKind.TRAITS: ("trait", "writer picked"),
        AskedKind.RATING: ("trait", "mean rating"),
        AskedKind.DECISION: ("question, and its harsher answer", "given that answer"),
    }[found.kind]
    sides = [f"{label}: {level}" for label in found.labels]
    return Table(["checkpoint", subject, *sides, f"difference, in {unit(found).name}"], rows)
