"""Files that are whole or absent whenever a process is killed, and names for them."""

import hashlib
import json
import os
import re
from pathlib import Path
from uuid import uuid4


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)


def file_name(text: str) -> str:
    """Any name, made safe to use as one part of a path."""
    return re.sub(r"[^\w.-]+", "_", text)[:80]


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
