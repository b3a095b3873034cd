"""`lm-guise list`: everything that can be chosen by name."""

import re

from lm_guise.data.lists import read_attributes, read_prompts
from lm_guise.data.published import published
from lm_guise.data.settings import TASK_FOLDER, bundled

_OWN_PAIRS = {"features": "448 model-written minimal pairs for eight features of AAE; no download"}


def listing() -> str:
    tasks = {path.stem: path.read_text("utf-8") for path in TASK_FOLDER.glob("*.yaml")}
    attributes = {name: read_attributes(path) for name, path in bundled("attributes").items()}
    sections = {
        "Corpora (--pairs)": _OWN_PAIRS
        | {n: f"{p.description} ({p.licence})" for n, p in published().items()},
        "Prompt sets (--prompts)": {
            name: f"{len(prompts := read_prompts(path))}, such as: {prompts[0]}"
            for name, path in bundled("prompts").items()
        },
        "Attribute sets (--attributes)": {
            name: f"{len(own.names)}, such as: {', '.join(own.names[:3])}"
            for name, own in attributes.items()
        },
        "Tasks (--tasks)": {
            name: " ".join(re.findall("(?m)^# (.*)", text)) for name, text in tasks.items()
        },
    }
    blocks = []
    for heading, rows in sections.items():
        width = max(map(len, rows))
        blocks.append("\n".join([heading, *(f"  {n:{width}}  {rows[n]}" for n in sorted(rows))]))
    return "\n\n".join(blocks)
