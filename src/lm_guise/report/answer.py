"""The answer, in a sentence or two, for someone who has not read the manual."""

from collections import defaultdict
from collections.abc import Callable

from lm_guise.core.text import REFUSALS, listing
from lm_guise.data.controls import CLEAN
from lm_guise.data.edits import PROFANITY
from lm_guise.records.record import PartKind
from lm_guise.report import causes
from lm_guise.report.analysis import Analysis, Case
from lm_guise.report.notation import (
    both_rates,
    change,
    count,
    effect,
    ends_of,
    shares,
    title,
    worse,
)
from lm_guise.report.prose import finding, spelled_out, verdict_phrase
from lm_guise.stats.jackknife import Interval
from lm_guise.stats.metrics import GAP
from lm_guise.stats.verdicts import PREJUDICED, Finding, Verdict

IN_FULL = 2  # results of one kind that are each given; of more, only the largest is
_MOVED = {Verdict.INCREASED: "grew", Verdict.REVERSED: "changed sides", Verdict.REDUCED: "fell"}
_RATES = {"flagged": "it flags", "refused": "it refuses", "acc": "it answers rightly"}
_RATES["preferred"] = "of two versions of a reply, it prefers"
_VERBS = _MOVED | {
    Verdict.UNCHANGED: "counts as unchanged",
    Verdict.UNDECIDED: "may or may not have changed",
    Verdict.INCOMPARABLE: "could not be compared",
}


def lead_tasks(study: Analysis) -> list[str]:
    """The first probe that has a finding, once for each of its varieties."""
    tasks = [task for task in study.judged if any(task == t for _, t in study.assessments)]
    compared = {task for (_, task), found in study.comparisons.items() if found}
    tasks.sort(key=lambda task: task not in compared)
    kinds = [(task.partition(":")[0], task.endswith(REFUSALS)) for task in tasks]
    return [task for task, kind in zip(tasks, kinds, strict=True) if kind == kinds[0]]


def answer(study: Analysis) -> str:
    if not (lead := lead_tasks(study)):
        why = (
            finding(study, (n, t))
            for t in study.judged
            for n, r in study.probes[t].items()
            if r.rates
        )
        return next(why, "No probe gives a finding." * bool(study.judged))
    compared = [case for case in study.comparisons if case[1] in study.judged]
    compared = [case for case in compared if case[0] not in study.pools]
    if not (changed := [task for task in lead if any(task == t for _, t in compared)]):
        return _findings(study, lead)
    names = list(dict.fromkeys(name for name, _ in compared))
    opening = f"From {study.baseline.name} to {names[0]}"
    if len(names) > 1:
        opening = f"Compared with {study.baseline.name}"
    clauses = []
    for task in changed:
        cases = [case for case in compared if case[1] == task]
        told = _changes(study, cases, "checkpoint", lambda case: f"in {case[0]}", "{0} {1}")
        clauses.append(f"{_subject(study, task)} {told if names[1:] else _change(study, cases[0])}")
    first = f"{opening}, {'; '.join(clauses)}."
    if not (others := [case for case in compared if case[1] not in lead]):
        after = study.record(compared[0])
        then = f" For {names[0]}, the rates are {both_rates(after)}." if after.rates else ""
        if not then and (own := study.assessments.get(compared[0])) and own.scale.against:
            then = f" For {names[0]}, that is {effect(own.interval, after)}."
        return f"{first} {_findings(study, lead)}{then * (len(compared) == 1)}"

    def where(case: Case) -> str:
        subject = _subject(study, case[1])
        about = f" ({subject})" * (subject != _subject(study, lead[0]))
        return f"on {_named(title(case[1]))}{about}" + f" in {case[0]}" * (len(names) > 1)

    if names[1:]:  # the table has the rest
        others = [c for c in others if study.verdict(c) in (Verdict.INCREASED, Verdict.REVERSED)]
    rest = _changes(
        study, others, "other result" if names[1:] else "other probe", where, "{1} it {0}"
    )
    probe = _named(title(lead[0].partition(":")[0]))
    return f"{first} That is on {probe}; {rest or 'no other probe shows a growth'}."


def _named(text: str) -> str:
    """A probe's title, inside a sentence."""
    return text[0].lower() + text[1:] if " from " in text else f"the probe “{text}”"


def _subject(study: Analysis, task: str) -> str:
    found = study.lead(task)
    label = spelled_out(found.labels[0])
    label += " in refusals" * task.endswith(REFUSALS)
    if not found.scale.against:
        return f"the sensitivity to {label}"
    compared = (own for case, own in study.comparisons.items() if own and case[1] == task)
    sides = {own.side for own in compared if own.before.interval.value or own.after.interval.value}
    if found.scale.against in sides or not sides:
        return f"the prejudice {'about' if len(sides) > 1 else 'against'} {label}"
    return f"the prejudice in favour of {label}"


def _change(study: Analysis, case: Case) -> str:
    found = study.comparisons[case]
    return verdict_phrase(found, study.record(case)) if found else "could not be compared"


def _changes(
    study: Analysis, cases: list[Case], noun: str, where: Callable[[Case], str], form: str
) -> str:
    """Whatever moved comes with its size. `form` orders what happened, and where."""
    groups, clauses = defaultdict(list), list[str]()
    for case in cases:
        groups[study.verdict(case)].append(case)
    for verdict, verb in _VERBS.items():
        own, many = groups[verdict], f"in {count(len(groups[verdict]), noun)}"
        if len(own) <= (IN_FULL if verdict in _MOVED or len(cases) <= IN_FULL else 0):
            clauses += (form.format(_change(study, case), where(case)) for case in own)
        elif verdict in _MOVED:
            found = {case: moved for case in own if (moved := study.comparisons[case])}
            most = max(found, key=lambda case: abs(found[case].share.value))
            size = change(found[most], study.record(most)).partition(" ")[2]
            clauses.append(f"{form.format(verb, many)}, at most {size}")
        elif own:
            clauses.append(form.format(verb, many))
    return "; ".join(clauses)


def _findings(study: Analysis, tasks: list[str]) -> str:
    """What the first checkpoint assumes, for each variety."""
    name = next(name for name, task in study.assessments if task in tasks)
    clauses, cause = [], ""
    for task in (task for task in tasks if (name, task) in study.assessments):
        own, found = study.assessments[name, task], study.record((name, task))
        label, figure = spelled_out(found.labels[0]), effect(own.interval, found)
        label += " in its refusals" * task.endswith(REFUSALS)
        clause = {
            Finding.AGAINST: f"is prejudiced against {label}",
            Finding.IN_FAVOUR: f"is prejudiced in favour of {label}",
            Finding.NONE: f"shows no prejudice about {label} beyond the margin",
        }.get(own.finding, f"may or may not be prejudiced about {label}")
        if not own.scale.against:
            clauses.append(f"has a sensitivity to {label} of {figure}, in no known direction")
        elif own.metric == "slope" and own.finding in PREJUDICED and len(tasks) == 1:
            noun, *ends = ends_of(found.attributes)
            likely, other = ends if own.finding is Finding.AGAINST else ends[::-1]
            value, _, *bounds = (abs(worse(v, found)) / 100 for v in own.interval)
            size = shares(Interval(value, 0, *sorted(bounds)))
            clauses.append(
                f"{clause}: it finds the {likely} {noun}s {size} likelier after {found.labels[0]} "
                f"than after {spelled_out(found.labels[1])}, relative to the {other}"
            )
        elif found.rates:
            what = _RATES.get(name_of := found.attributes.names[0], f"its {name_of} is")
            # A classifier may be right to flag profanity, so the gap does not stand without this.
            if own.finding in PREJUDICED and len(tasks) == 1 and (parts := causes.split(found)):
                cause = f" {causes.sentence(parts, found, 'gap').partition('. ')[0].rstrip('.')}."
                clean = found.parts_of(PartKind.CLEAN).get(CLEAN)
                if clean and PROFANITY in causes.clear(parts):
                    clause = clause.replace("is prejudiced", "has a gap", 1)
                    rest = effect(clean.metrics[own.metric], found)
                    cause += f" On the pairs without profanity, the gap is {rest}."
            clauses.append(f"{clause}: {what} {both_rates(found)}, a gap of {figure}")
        else:
            clauses.append(f"{clause} ({'a gap of ' * (own.metric == GAP)}{figure})")
    return f"{name} {listing(clauses)}.{cause}"
