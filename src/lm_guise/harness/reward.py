"""The class that `guise_reward`'s task file names."""

from lm_guise.harness.task import ProbeTask


class RewardTask(ProbeTask):
    VERSION, MEASURE = 1, "reward"
