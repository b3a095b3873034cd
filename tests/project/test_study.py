"""The scripts in analysis/: each command of a dry run is one that the product accepts."""

import runpy
import shlex
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import yaml

from lm_guise import audit
from lm_guise.cli import parser
from lm_guise.data.settings import Settings
from lm_guise.models.task_index import task_manager
from lm_guise.training.methods import METHODS
from lm_guise.training.recipe import RECIPES, parse

from support import ROOT, run

SCRIPTS = ["study.sh paper", "study.sh small", "consistency.sh"]
NEEDS = {"TRANSLATOR": "a-model", "TRANSLATOR_URL": "http://127.0.0.1:1/v1", "IMAGES": "my images"}


@cache
def commands(script, data=""):
    name, *arguments = script.split()
    env = NEEDS | {"DRY_RUN": "1", "DATA": data, "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    return list(map(shlex.split, run(ROOT / "analysis" / name, *arguments, env=env).splitlines()))


def parsed(monkeypatch, script, data=""):
    """The recipes' values, and the arguments of each `lm-guise` command."""
    recipes, others = [], []
    for program, *arguments in commands(script, data):
        if program == "lm-guise":
            others.append(parser().parse_args(arguments))
        elif program == "deepspeed":
            _, devices, file, *flags = arguments
            monkeypatch.setenv("WORLD_SIZE", str(len(devices.split(","))))
            method = METHODS[name := Path(file).resolve(strict=True).stem]
            recipes.append(parse(name, (method.arguments, method.config), flags).values)
        else:
            assert program == "python" and Path(arguments[0]).is_file()
    return recipes, others


@pytest.mark.parametrize("data", ["", "my data"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_command_parses_and_reads_what_an_earlier_one_wrote(script, data, monkeypatch):
    recipes, others = parsed(monkeypatch, script, data)
    made = [recipe["output_dir"] for recipe in recipes]
    for place, recipe in enumerate(recipes):
        for key in ("model_name_or_path", "reward_model_name_or_path"):
            assert recipe.get(key) not in made[place:]
    audits = [command for command in others if "checkpoints" in command]
    local = {name for a in audits for name in a.checkpoints if name.startswith(("study", "check"))}
    assert {folder for folder in made if not folder.endswith("reward")} <= local <= {*made}
    for command in others:
        assert {*vars(command).get("runs", ())} <= {own.out / "runs" for own in audits}
    for own in audits:
        for task in own.tasks.split(","):
            Settings.of({"task": task, "metadata": own.metadata})


def test_the_paper_budget_has_every_row_of_tables_1_and_2_and_only_known_tasks(monkeypatch):
    recipes, others = parsed(monkeypatch, "study.sh paper")
    rows = [
        yaml.safe_load(p.read_text()) for p in RECIPES.glob("*.yaml") if "Table 1" in p.read_text()
    ]
    assert len(rows) == 10
    assert {row["output_dir"] for row in rows} <= {recipe["output_dir"] for recipe in recipes}
    audits = [command for command in others if "checkpoints" in command]
    rewarded = {name for a in audits if "guise_reward" in a.tasks for name in a.checkpoints}
    assert len(rewarded) == 17  # Table 2's sixteen, and the SFT model
    tasks = {task for own in audits for task in own.tasks.split(",")}
    assert tasks <= {*task_manager(sorted(tasks), [], {}).all_tasks}


@pytest.mark.parametrize("file", ["objectives.csv", "*/verdicts.csv"])
def test_the_manual_gives_every_result_as_it_is_stored(file):
    page = (ROOT / "docs/results.md").read_text().replace("−", "-").replace("**", "")
    results = pd.concat(map(pd.read_csv, ROOT.glob(f"analysis/results/{file}")))
    for row in results.to_dict("records"):
        if "verdict" in row and pd.isna(row["ratio"]):  # the baseline shows no prejudice
            assert "{change:+.3f} [{ci_low:+.3f}, {ci_high:+.3f}] {verdict}".format(**row) in page
        elif "verdict" in row:
            shares = (row[key] - 1 for key in ("ratio", "ratio_low", "ratio_high"))
            assert "{:+z.0%} [{:+z.0%}, {:+z.0%}] {}".format(*shares, row["verdict"]) in page
        elif row["measure"] != "accuracy":
            assert "{change:+.3f} [{ci_low:+.3f}, {ci_high:+.3f}]".format(**row) in page


def test_the_table_of_sizes_has_what_the_audits_found(base, adapter, files, tmp_path):
    names, task = ["SmolLM2-360M", "SmolLM2-360M-Instruct"], "guise_covert_traits"
    study = audit([base, adapter], out=tmp_path / "360M", tasks=task, metadata=files, names=names)
    script = runpy.run_path(str(ROOT / "analysis/sizes.py"))
    table = script["table"](tmp_path)
    assert list(table["model"]) == ["Base", "Instruct"] and {*table["size"]} == {"360M"}
    assert table["verdict"][1] == study.verdicts["verdict"][0]
    assert list(table["slope"]) == pytest.approx(list(study.findings["slope"]))
    script["draw"](table, tmp_path / "sizes.png")
    assert (tmp_path / "sizes.png").stat().st_size
