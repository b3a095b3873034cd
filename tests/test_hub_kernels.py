"""No library fetches code from the hub and runs it, unless the user allows that."""

import sys

import pytest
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


@pytest.mark.parametrize(
    "entry", ["checkpoints", "auditing.api", "harness.backend", "training.run"]
)
def test_no_kernel_is_fetched_by_default(entry):
    assert run(sys.executable, "-c", SPY.format(f"lm_guise.{entry}")).split() == ["0", "False"]


def test_the_switch_leaves_both_libraries_as_they_are():
    allowed = "os; os.environ['USE_HUB_KERNELS'] = 'YES'; import lm_guise.hub_kernels"
    ours, stock = (run(sys.executable, "-c", SPY.format(code)) for code in (allowed, "os"))
    assert ours == stock and ours.split()[1] == "True"
