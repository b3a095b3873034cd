"""Matched-guise probes of dialect prejudice in language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lm_guise import report
    from lm_guise.auditing.api import audit
    from lm_guise.scoring.scorer import score

__version__ = "0.3.0"
__all__ = ["audit", "report", "score"]
_HOMES = {"audit": "lm_guise.auditing.api", "score": "lm_guise.scoring.scorer"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and reports never pay for torch.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "report":
        return import_module("lm_guise.report")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
