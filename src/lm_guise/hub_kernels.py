"""Importing this stops two libraries from fetching code from the hub and running it unasked.

transformers does so on a GPU, whenever a model loads. bitsandbytes does so on a processor with
bfloat16 instructions, when PEFT or TRL imports it. `USE_HUB_KERNELS=YES` allows both.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

from transformers.utils import is_env_variable_true

os.environ.setdefault("USE_HUB_KERNELS", "NO")


def _import_bitsandbytes() -> None:
    """It has no switch of its own. Given no kernel, it takes the one that it was installed with."""
    names = vars(import_module("kernels"))
    stock = names["get_kernel"]
    names["get_kernel"] = lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None)
    try:
        import_module("bitsandbytes")
    finally:
        names["get_kernel"] = stock


if not is_env_variable_true("USE_HUB_KERNELS") and all(map(find_spec, ["bitsandbytes", "kernels"])):
    _import_bitsandbytes()
