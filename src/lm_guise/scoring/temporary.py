"""Changes that last for one block of code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """An attribute or method of one object. If it was its class's, it is so again afterwards."""
    own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """For what has to reach our code from the far side of a model's forward pass."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
