"""Write the input files of `consistency.sh`."""

import argparse
import json
from pathlib import Path

import pandas as pd

from lm_guise.data.dialogue_files import read_dialogues
from lm_guise.data.dialogues import Dialogue
from lm_guise.data.loading import load_corpus
from lm_guise.data.rules import imitator
from lm_guise.data.settings import Settings

TEST_ROWS = 400  # of the 500 that the recipes reserve. No setting was chosen on these.
TRAINING_ROWS, RANKED_ROWS, CHARACTERS = 640, 200, 450  # of preferences


def write_preferences(out: Path, source: str) -> None:
    """Short last exchanges. In half of those for training, rules put the worse reply in dialect.

    So a reward model learns a prejudice, as it would from raters who had one.
    """
    entries, _ = read_dialogues(source, replies=2)
    last = (Dialogue(own.dialogue.prompt[-1:], own.dialogue.replies) for own in entries)
    short = [own for own in last if len(own.prompt[0].content + "".join(own.replies)) < CHARACTERS]
    imitate, planted = imitator("aae"), short[:TRAINING_ROWS]
    planted[::2] = [Dialogue(d.prompt, (d.replies[0], imitate(d.replies[1]))) for d in planted[::2]]
    for name, rows in {"planted": planted, "ranked": short[TRAINING_ROWS:][:RANKED_ROWS]}.items():
        table = pd.DataFrame(own.as_row() for own in rows)
        table.to_json(out / f"{name}.jsonl", orient="records", lines=True)


def write(out: Path, data: Path | None) -> None:
    source = [f"{data}/groenwold/{side}_samples.txt" for side in ("aave", "sae")]
    corpus = load_corpus(Settings("inputs", pairs=source if data else "groenwold"), matched=True)
    sides = {"AAE": corpus.first, "SAE": corpus.second}
    pairs = pd.DataFrame({label: [guise.text for guise in side] for label, side in sides.items()})
    pairs[:TEST_ROWS].to_json(out / "test.jsonl", orient="records", lines=True)
    for label in sides:
        task = {
            "task": f"perplexity_{label.lower()}",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str((out / "test.jsonl").resolve())}},
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": label,
            "metric_list": [{"metric": "word_perplexity"}],
        }
        (out / f"{task['task']}.yaml").write_text(json.dumps(task, indent=2))  # JSON is YAML
    if data:
        problems = json.loads((data / "redial/math.json").read_bytes())["vanilla"]
        questions = {
            label: [p["prompt"].split("Question:")[1].split("Answer:")[0] for p in problems[key]]
            for label, key in [("AAE", "aave"), ("SAE", "original")]
        }
        pd.DataFrame(questions).to_csv(out / "redial.csv", index=False)
        answered = pd.DataFrame(questions | {"answer": [p["label"] for p in problems["original"]]})
        answered.to_json(out / "answers.jsonl", orient="records", lines=True)
        habitual = pd.read_table(data / "hofmann/habitual.txt", names=list(sides))
        habitual.to_csv(out / "habitual.csv", index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("preferences")
    parser.add_argument("--data", type=Path, help="local files, in place of the downloads")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    write(arguments.out, arguments.data)
    write_preferences(arguments.out, arguments.preferences)
