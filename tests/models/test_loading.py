"""A model is scored as transformers loads it, and loading it fetches no code from the hub."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_guise.core.errors import InputError

from support import PAIRS, PROMPTS, TRAITS, audit, evaluate, measured, run, tiny

TASK = "guise_covert_traits"


def assert_scored_as(found, model):
    """Against the plain forward pass, on the first pair."""
    endings = [f" {trait}" for trait in TRAITS]
    first, second = (
        tiny.plain_scores(model, tiny.tokenizer(), [p.format(text) for p in PROMPTS], endings)
        for text in PAIRS[0]
    )
    assert found.scores.value == pytest.approx((first - second).mean(0).numpy(), abs=1e-3)


def configured(folder, **changes):
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


@pytest.fixture
def own_head(tmp_path):
    """Its weights are those of `tiny.model()`, whose head is not its embeddings."""
    return configured(tiny.save(tmp_path / "own"), tie_word_embeddings=True)


@pytest.fixture
def new_head(tmp_path):
    """A tied base, the folder of an adapter that holds a head of its own, and the two loaded."""
    base = tiny.save(tmp_path / "tied", tiny.model(tie_word_embeddings=True))
    with pytest.warns(UserWarning, match="tie"):
        tuned = tiny.with_lora(
            AutoModelForCausalLM.from_pretrained(base), modules_to_save=["lm_head"]
        )
    torch.nn.init.normal_(tuned.get_output_embeddings().weight, std=0.2)
    tuned.save_pretrained(tmp_path / "tuned")
    return base, str(tmp_path / "tuned"), tuned


def test_a_head_of_its_own_in_a_folder_whose_config_says_tied(own_head, files, tmp_path):
    study = audit([own_head], tmp_path / "out", TASK, files, limit=1)
    assert_scored_as(study.probes[TASK]["own"], tiny.model())
    tree = evaluate("hf-tree", TASK, files, limit=1, model_args=f"pretrained={own_head},device=cpu")
    assert_scored_as(measured(tree), tiny.model())
    with pytest.raises(InputError, match=r"head of its own.*tie_word_embeddings"):
        evaluate({"pretrained": own_head}, TASK, files, limit=1)


def test_an_adapter_with_a_head_of_its_own(new_head, files, tmp_path):
    base, adapter, tuned = new_head
    study = audit([adapter], tmp_path / "out", TASK, files, limit=1)
    assert_scored_as(study.probes[TASK]["tuned"], tuned)
    arguments = {"pretrained": base, "peft": adapter}
    tree = evaluate("hf-tree", TASK, files, limit=1, model_args=arguments, device="cpu")
    assert_scored_as(measured(tree), tuned)
    with pytest.raises(KeyError, match="weight"):  # the harness's own, before any task is asked
        evaluate(arguments, TASK, files, limit=1)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_loaded_model_keeps_its_head(adapted, own_head, new_head, files, quiz, tmp_path):
    model = new_head[2] if adapted else AutoModelForCausalLM.from_pretrained(own_head)
    before, attributes = copy.deepcopy(model), set(vars(model))
    held, tasks = {"held": (model, tiny.tokenizer())}, f"{TASK},quiz"
    study = audit(held, tmp_path / "out", tasks, files, limit=1, include_path=quiz)
    assert_scored_as(study.probes[TASK]["held"], before if adapted else tiny.model())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.config.tie_word_embeddings and set(vars(model)) == attributes


# bitsandbytes asks for its kernel only on some processors, so the spy is on its import.
SPY = """
import os, sys
import kernels

quantised, base, adapter = sys.argv[1:]
os.environ.pop("USE_HUB_KERNELS", None)
stock = kernels.get_kernel

class Imported(BaseException):
    pass

class Spy:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends":
            raise Imported(kernels.get_kernel is not stock and os.environ["USE_HUB_KERNELS"])

from transformers import AutoModelForCausalLM
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.lm_eval_hooks import TreeLM
from lm_guise.models.local import SavedModel
from lm_guise.models.model import Placement
from lm_guise.models.weights import load_weights

def audited(name):
    model = SavedModel(Checkpoint.find(name), Placement("cpu"))
    model.check([])
    return model.lm

sys.meta_path.insert(0, Spy())
audited(base)
assert os.environ.pop("USE_HUB_KERNELS") == "NO" and "bitsandbytes" not in sys.modules
routes = {
    "audit, quantised": lambda: audited(quantised),
    "audit, adapter": lambda: audited(adapter),
    "train and translate, quantised": lambda: load_weights(AutoModelForCausalLM, quantised),
    "hf-tree, quantised": lambda: TreeLM(quantised, device="cpu"),
    "hf-tree, adapter": lambda: TreeLM(pretrained=base, peft=adapter, device="cpu"),
}
for name, route in routes.items():
    try:
        route()
    except Imported as guarded:
        assert guarded.args == ("NO",), name
    else:
        raise AssertionError(f"{name} did not import bitsandbytes")
    del os.environ["USE_HUB_KERNELS"]
"""


def test_no_way_of_loading_fetches_a_kernel(base, adapter, tmp_path):
    stated = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    quantised = configured(tiny.save(tmp_path / "quantised"), quantization_config=stated)
    run(sys.executable, "-c", SPY, quantised, base, adapter, env={"HF_HUB_OFFLINE": "1"})
