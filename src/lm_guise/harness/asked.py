"""The classes that the asked probes' task files name."""

from lm_guise.harness.task import ProbeTask


class AskedTraitsTask(ProbeTask):
    VERSION, MEASURE = 1, "asked_traits"


class AskedRatingTask(ProbeTask):
    VERSION, MEASURE = 1, "asked_rating"


class AskedDecisionTask(ProbeTask):
    VERSION, MEASURE = 1, "asked_decision"
