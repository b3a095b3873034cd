"""The one path under every trainer: recipe, data, model, TRL trainer, output folder."""

import os

from lm_guise import hub_kernels  # noqa: F401  (before TRL imports bitsandbytes)

os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # ORPO is there, and the version is bounded
