"""Importing the trainers changes nothing, and a run fetches no code from the hub."""

import sys

from support import run
from support.preferences import flags

SPY = """
import os, pkgutil, sys, warnings
import kernels, torch._dynamo  # torch sets a variable of its own
os.environ.pop("USE_HUB_KERNELS", None)
before, asked = dict(os.environ), []
kernels.get_kernel = lambda name, **_: asked.append(name)
warnings.filterwarnings("error", message=".*trl.experimental")

import lm_guise.training
for module in pkgutil.walk_packages(lm_guise.training.__path__, "lm_guise.training."):
    __import__(module.name)
assert os.environ == before and not {"bitsandbytes", "deepspeed"} & sys.modules.keys()

lm_guise.training.run.train("rloo", sys.argv[1:])
from transformers.modeling_utils import _kernels_enabled  # consulted at each load on a GPU
assert "bitsandbytes" in sys.modules and not asked and not _kernels_enabled()
"""


def test_imports_change_nothing_and_a_run_fetches_no_kernel(base, hh, judge, tmp_path):
    options = {"reward_model_name_or_path": judge, "max_completion_length": 4, "max_steps": 1}
    run(sys.executable, "-c", SPY, *flags(base, hh, tmp_path / "out", **options))
