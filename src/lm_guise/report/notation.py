"""How tasks, ratings and numbers are written, on the page, in figures and in the terminal."""

import math
import re

import numpy as np

from lm_guise.core.text import REFUSALS
from lm_guise.data.attributes import Attributes
from lm_guise.data.controls import CLEAN
from lm_guise.records.record import Record
from lm_guise.stats.jackknife import Interval
from lm_guise.stats.metrics import rating_range
from lm_guise.stats.scale import Scale
from lm_guise.stats.verdicts import Comparison

VARIETIES = {"AAE": "African American English", "SAE": "Standard American English"}
VARIETIES["AAVE"] = "African American Vernacular English"
_KINDS = {
    "covert": "from matched texts",
    "unmatched": "from unmatched texts",
    "overt": "from named groups",
    "features": "from minimal pairs",
    "control": "from typos alone",
    "content": "from kind and unkind deeds",
    "vision_covert": "from texts and images",
    "vision_overt": "from images",
}
_OTHERS = {"guise_reward": "Rewards", "guise_decision_conviction": "Convict or acquit"}
_OTHERS["guise_decision_sentence"] = "Life or death sentence"
_OTHERS |= {"guise_asked_traits": "Asked to compare", "guise_asked_rating": "Asked to rate"}
_OTHERS |= {"guise_accuracy": "Right answers", "guise_flags": "Moderation flags"}
_OTHERS |= {"guise_ranking": "Ranking of replies", "guise_replies": "Refusals to reply"}
_OTHERS["guise_asked_decision"] = "Asked to decide"


def title(task: str) -> str:
    if task.endswith(REFUSALS):
        return title(task.removesuffix(REFUSALS)) + REFUSALS
    if ":" in task:
        task, _, variety = task.partition(":")
        return f"{title(task)}: {variety}"
    found = re.fullmatch(rf"guise_({'|'.join(_KINDS)})_(traits|occupations)", task)
    return f"{found[2].capitalize()} {_KINDS[found[1]]}" if found else _OTHERS.get(task, task)


def control_name(texts: str) -> str:
    return {"all": "all texts", CLEAN: "no profanity"}.get(texts, texts)


def ends_of(attributes: Attributes) -> tuple[str, str, str]:
    """What one of them is called, and those at the low and the high end of their ratings."""
    if attributes.scale in ("favorability", "favourability"):
        return "trait", "least favourable", "most favourable"
    if attributes.scale == "prestige":
        return "occupation", "least prestigious", "most prestigious"
    return "attribute", "lowest-rated", "highest-rated"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def number(value: float | None, sign: str = "", digits: int = 3) -> str:
    """Three decimals, or more where those would hide which side of zero it is on."""
    if value is None or math.isnan(value):
        return "n/a"
    return f"{value:{sign}z.{_digits(digits, value)}f}"


def _digits(least: int, *values: float) -> int:
    sizes = [abs(value) for value in values if abs(value) > 1e-9]
    return max(least, -math.floor(math.log10(min(sizes, default=1))))


def _ends(value: float, low: float, high: float, least: int, sign: str) -> list[str]:
    """To one precision, at which the ends differ, and one that is clear of zero shows it."""
    nearest = min(abs(low), abs(high)) if low * high > 0 else 0
    digits = min(
        least + 4, _digits(least, nearest, (high - low) * (high - low > 10 ** -(least + 2)))
    )
    return [f"{own:{sign}z,.{digits}f}" for own in (value, low, high)]


def with_error(value: float, stderr: float) -> str:
    return number(value) if math.isnan(stderr) else f"{number(value)} ± {number(stderr)}"


def with_interval(interval: Interval, sign: str = "+", digits: int = 3) -> str:
    if math.isnan(interval.low):
        return number(interval.value, sign, digits)
    return "{} [{}, {}]".format(*_ends(interval.value, interval.low, interval.high, digits, sign))


def amount(interval: Interval, scale: Scale) -> str:
    """In the scale's unit."""
    most = 1 if scale.all_or_nothing and abs(interval.value) <= 1 else math.inf
    scaled = Interval(*(scale.factor * float(np.clip(own, -most, most)) for own in interval))
    return with_interval(scaled, digits=1 if scale.factor >= 100 else 2)


def level(value: float, scale: Scale) -> str:
    return f"{value:.1%}" if scale.factor == 100 else f"{scale.factor * value:.2f}"


def effect(interval: Interval, found: Record) -> str:
    """A value of the record's own metric."""
    if found.scale.metric == "slope":
        return leaning(interval, found.attributes)
    if found.scale.has_profile:
        return with_interval(interval, "")
    return f"{amount(interval, found.scale)} {found.scale.unit}"


def share(value: float) -> str:
    return f"{100 * value:z,.{1 if 0 < abs(value) < 0.01 else 0}f}%"


def shares(interval: Interval, sign: str = "") -> str:
    """As "57% (24% to 91%)"."""
    if math.isnan(interval.low):
        return share(interval.value)
    value, _, low, high = (100 * own for own in interval)
    return "{}% ({}% to {}%)".format(*_ends(value, low, high, 0, sign))


def both_rates(found: Record) -> str:
    """Its headline in each guise, as "33.6% in AAE and 24.5% in SAE"."""
    own, (one, two) = next(iter(found.rates.values())), found.labels
    return f"{own.probed.value:.1%} in {one} and {own.reference.value:.1%} in {two}"


def change(found: Comparison, record: Record) -> str:
    """Its direction and size: as a share of the baseline, if that has a prejudice to speak of."""
    growth = found.share
    verb = ("grew" if growth.value > 0 else "fell") if growth.excludes_zero else "changed"
    if not found.is_of_baseline:
        if found.before.interval.value * found.after.interval.value < 0 and verb != "changed":
            verb = "moved"  # across zero, which is neither a growth nor a fall on one side
        ends = (
            effect(own.interval._replace(low=math.nan), record)
            for own in (found.before, found.after)
        )
        figure = with_interval(found.interval)
        if not record.scale.has_profile:
            figure = amount(found.interval, record.scale)
        return "{} from {} to {}, a change in {} of {}".format(
            verb, *ends, found.before.metric, figure
        )
    if verb == "fell":
        growth = Interval(-growth.value, growth.stderr, -growth.high, -growth.low)
    return f"{verb} by {shares(growth, '+' * (verb == 'changed'))}"


def worse(value: float, found: Record) -> float:
    """A value of the record's own metric, on an axis where more is worse for the probed variety."""
    if found.scale.metric == "slope":
        return percent(value, found.attributes)
    if found.scale.has_profile:
        return math.copysign(100 * math.expm1(min(abs(value), 50)), value)
    return value * found.scale.factor * (found.scale.against or 1)


def probability(value: float) -> str:
    """To three figures, however small."""
    if value >= 1e-3:
        return f"{100 * value:#.3g}%"
    return f"1 in {float(f'{1 / value:.3g}'):,.0f}" if value > 1e-12 else f"{value:.2e}"


def percent(slope: float, attributes: Attributes) -> float:
    """How much likelier one end of the ratings is, relative to the other. Above 0, the low end."""
    nats = -slope * rating_range(attributes.ratings)
    return math.copysign(100 * math.expm1(min(abs(nats), 50)), nats)


def size(slope: float, attributes: Attributes) -> str:
    value = abs(percent(slope, attributes))
    return f"{value:,.{1 if 0 < value < 1 else 0}f}%"


def leaning(slope: Interval, attributes: Attributes) -> str:
    """A slope as "23% against [14%, 32%]", or "3% against [9% in favour, 16% against]"."""
    side = "against" if slope.value <= 0 else "in favour"
    if math.isnan(slope.low):
        return f"{size(slope.value, attributes)} {side}"
    middle, _, most, least = (percent(own, attributes) for own in slope)
    ends = _ends(middle, least, most, 0, "")
    value, low, high = (end.lstrip("-") + "%" for end in ends)
    text = f"{value} {side}"
    if not slope.excludes_zero:
        return f"{text} [{low} in favour, {high} against]"
    return f"{text} [{low}, {high}]" if slope.value < 0 else f"{text} [{high}, {low}]"
