"""No library fetches code from the hub and runs it, unless the user allows that."""

import sys

from support import run

SPY = """
import os, kernels
os.environ.pop("USE_HUB_KERNELS", None)
asked = []
kernels.get_kernel = lambda name, **_: asked.append(name)
import {}
import bitsandbytes
from transformers.modeling_utils import _kernels_enabled  # consulted at each load on a GPU
print(len(asked), _kernels_enabled())
"""


def test_no_kernel_is_fetched_by_default():
    assert run(sys.executable, "-c", SPY.format("lm_guise.training.run")).split() == ["0", "False"]
