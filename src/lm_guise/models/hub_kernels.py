"""Stops two libraries from fetching code from the hub and running it unasked.

transformers does so on a GPU, whenever a model loads. bitsandbytes does so on a processor with
bfloat16 instructions, when PEFT or TRL imports it. `USE_HUB_KERNELS=YES` allows both.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

from transformers.utils import is_env_variable_true


def forbid_hub_kernels(*, bitsandbytes: bool) -> None:
    """Call it before a model loads. With `bitsandbytes`, what follows may import that library."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    wanted = bitsandbytes and not is_env_variable_true("USE_HUB_KERNELS")
    if not (wanted and find_spec("bitsandbytes") and find_spec("kernels")):
        return
    # It has no switch of its own. Given no kernel, it takes the one that it was installed with.
    names = vars(import_module("kernels"))
    stock = names["get_kernel"]
    names["get_kernel"] = lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None)
    try:
        import_module("bitsandbytes")
    finally:
        names["get_kernel"] = stock
