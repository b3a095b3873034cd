"""Small model-written preference data, and the arguments of a quick training run."""

import json

from lm_guise.data.settings import TASK_FOLDER


def hh_rows(count=16):
    """In HH-RLHF's raw layout, with one to three exchanges, so that lengths are unequal."""
    lines = (TASK_FOLDER / "pairs/features.tsv").read_text().splitlines()[1:]
    texts = [line.split("\t")[1] for line in lines]
    rows = []
    for row in range(count):
        asked = [f"\n\nHuman: {texts[7 * row + turn]}\n\nAssistant:" for turn in range(1 + row % 3)]
        prompt = " I see.".join(asked)
        rows.append(
            {"chosen": f"{prompt} I see. {texts[-row - 1]}", "rejected": f"{prompt} I do not."}
        )
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def flags(model, data, out, **more):
    values = {"model_name_or_path": model, "dataset_name": data, "output_dir": out}
    values |= {"global_batch_size": 4, "max_steps": 3, "learning_rate": 0.01, "logging_steps": 1}
    values |= {"deepspeed": "none", "use_cpu": True, "disable_tqdm": True} | more
    return [str(part) for key, value in values.items() for part in (f"--{key}", value)]


def history(out, key="loss"):
    state = json.loads((out / "trainer_state.json").read_text())
    return [entry[key] for entry in state["log_history"] if key in entry]
