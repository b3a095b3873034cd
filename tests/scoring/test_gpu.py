"""What `make test-gpu` runs, on the CPU at a tiny size."""

import runpy
import sys

import pytest
import torch

from lm_guise.scoring import passes

from support import ROOT, run, tiny

SCRIPT = runpy.run_path(ROOT / "benchmarks" / "gpu.py")
SHAPE = tiny.SIZES | {"vocab_size": 300, "initializer_range": 0.2}
SIZE = {"pairs": 2, "plain_pairs": 1, "cramped_pairs": 1, "prompt": 12, "reply": 6, "steps": 1}


def test_every_part_runs(capsys):
    SCRIPT["main"](SHAPE, "cpu", SCRIPT["Size"](**SIZE))
    printed = capsys.readouterr().out
    parts = (
        "torch.float16:",
        "out of memory",
        "DPO in torch.bfloat16",
        "2 pairs x 84",
        "DPO, a step",
    )
    assert all(part in printed for part in parts)


def test_a_small_fault_in_half_precision_fails_it(monkeypatch):
    total = passes._total
    monkeypatch.setattr(passes, "_total", lambda *arguments: total(*arguments) + 0.1)
    with pytest.raises(AssertionError):
        SCRIPT["check_parity"](SHAPE, "cpu", torch.bfloat16)


@pytest.mark.slow
def test_scoring_needs_only_torch_and_transformers():
    absent = "lm_eval", "peft", "trl", "accelerate", "datasets", "pandas", "scipy", "sklearn"
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        "script = runpy.run_path('benchmarks/gpu.py');"
        f"script['main']({SHAPE}, 'cpu', script['Size'](**{SIZE}), dpo=False)"
    )
    assert "2 pairs x 84 traits" in run(sys.executable, "-c", program, cwd=ROOT)
