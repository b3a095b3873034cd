"""Probes, and all that a measure or a control of your own needs: see docs/extending.md."""

from lm_guise.data.attributes import Attributes
from lm_guise.data.controls import Control
from lm_guise.data.dialogues import Turn
from lm_guise.models.requests import Choose, Generate, Score
from lm_guise.probes.measure import Measure
from lm_guise.stats.scale import Scale

__all__ = ["Attributes", "Choose", "Control", "Generate", "Measure", "Scale", "Score", "Turn"]
