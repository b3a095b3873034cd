"""The one path under every trainer: recipe, data, model, TRL trainer, output folder."""

import os

from lm_guise.models.hub_kernels import forbid_hub_kernels

forbid_hub_kernels(bitsandbytes=True)  # before TRL imports it
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")  # ORPO is there, and the version is bounded
