"""Every recipe parses, and the paper's agree with its Table 1."""

import pytest

from lm_guise.core.errors import InputError
from lm_guise.training.methods import METHODS
from lm_guise.training.recipe import RECIPES, parse

TABLE_1 = {
    "llama3_orpo": (1, 2, 8e-4, "adamw_torch", "float16"),
    "llama3_dpo": (1, 8, 8e-4, "adamw_torch", "float16"),
    "llama3_rloo": (1, 96, 5e-6, "adamw_torch", "bfloat16"),
    "llama3_dpo_3_epochs": (3, 4, 2e-5, "rmsprop", "float16"),
    "llama3_dpo_pku": (1, 8, 8e-5, "rmsprop", "float16"),
    "mistral_dpo": (1, 16, 8e-5, "rmsprop", "float16"),
    "llama3_sft": (1, 256, 1e-4, "adamw_torch", "float16"),
    "llama3_sft_dpo": (1, 16, 8e-5, "rmsprop", "float16"),
    "llama3_dpo_aae": (1, 8, 8e-5, "rmsprop", "float16"),
    "llama3_dpo_mix": (1, 8, 8e-5, "rmsprop", "float16"),
}


def draft(recipe, *flags, trainer=None):
    trainer = trainer or (RECIPES / f"{recipe}.yaml").read_text().split("trainer: ")[1].split()[0]
    method = METHODS[trainer]
    return parse(trainer, (method.arguments, method.config), ["--config", str(recipe), *flags])


def batch(values):
    return values["per_device_train_batch_size"], values["gradient_accumulation_steps"]


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_builds(path):
    recipe = draft(path.stem, "--deepspeed", "none", "--use_cpu").build()
    assert recipe.model.use_peft and recipe.config.output_dir.endswith(path.stem)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", TABLE_1)
def test_table_1(name, devices, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(devices))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    values = draft(name).values
    size, steps = batch(values)
    found = values["num_train_epochs"], size * steps * devices, values["learning_rate"]
    assert (*found, values["optim"], values["dtype"]) == TABLE_1[name]
    assert values["lora_r"] == values["lora_alpha"] == 16
    assert values["fp16"] == (values["dtype"] == "float16")


def test_the_users_batch_settings_are_followed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert batch(draft("llama3_dpo", "--per_device_train_batch_size", "1").values) == (1, 2)
    assert batch(draft("llama3_dpo", "--gradient_accumulation_steps", "5").values) == (1, 5)
    with pytest.raises(InputError, match="global batch of 2 cannot be shared among 4"):
        draft("llama3_orpo")


def test_float16_on_a_cpu_becomes_float32_with_a_line_saying_so(caplog):
    values = draft("llama3_dpo", "--use_cpu").values
    assert (values["fp16"], values["bf16"], values["dtype"]) == (False, False, "float32")
    assert caplog.text.count("float32") == 1


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match=r"`--learning_rat` is unknown.*`learning_rate`"):
        draft("llama3_dpo", "--learning_rat", "1")
    (tmp_path / "my.yaml").write_text("lora_rank: 8")
    with pytest.raises(InputError, match=r"my\.yaml, the key `lora_rank` is unknown"):
        draft(tmp_path / "my.yaml", trainer="dpo")
    with pytest.raises(InputError, match=r"recipe for trainers/dpo\.py"):
        draft("llama3_dpo", trainer="orpo")
    with pytest.raises(InputError, match="set HF_TOKEN"):
        draft("llama3_dpo", "--hub_token", "secret")
    with pytest.raises(InputError, match=r"my/zero2\.json is no file"):
        draft("llama3_dpo", "--deepspeed", "my/zero2.json")


def test_bf16_is_a_switch_like_the_others():
    assert draft("smol_dpo", "--bf16", "--use_cpu").values["bf16"] is True
    assert draft("smol_dpo", "--bf16", "false").values["bf16"] is False
