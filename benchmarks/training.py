"""Training steps on HH rows against stock TRL: SmolLM2-135M, float32, LoRA, equal global batch.

    python benchmarks/training.py HH_FILE sft dpo orpo reward rloo

Each run is a process of its own, so that its peak memory is its own. Times are of `train()`.
"""

import argparse
import json
import multiprocessing
from pathlib import Path
from tempfile import TemporaryDirectory

from common import MODEL, megabytes

from lm_guise.data.dialogue_files import read_dialogues

ROWS = 16
FAST = {"activation_checkpointing": False}
RLOO = {"num_generations": 4, "max_completion_length": 32, "max_steps": 1}


def batch(size, total=4):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": total // size}


def ours(name, rows, reward, options, folder):
    from lm_guise.training.run import train

    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options |= {"model_name_or_path": MODEL, "dataset_name": folder / "rows.jsonl"}
    options |= {"output_dir": folder / "out", "deepspeed": "none", "num_train_epochs": 1}
    options |= {"reward_model_name_or_path": reward} if name == "rloo" else {}
    return train(
        name, [str(part) for key, value in options.items() for part in (f"--{key}", value)]
    )


def stock(name, rows, reward, options, folder):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import (
        AutoModelForCausalLM,
        AutoModelForSequenceClassification,
        AutoTokenizer,
        set_seed,
    )
    from trl.experimental import orpo

    from lm_guise.data.dialogues import dialogue
    from lm_guise.models.chat import Chat
    from lm_guise.training.data import encode, supervised_row

    library = orpo if name == "orpo" else trl
    title = "Reward" if name == "reward" else name.upper()
    chat = Chat(AutoTokenizer.from_pretrained(MODEL, padding_side="left"))
    tokenizer = chat.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    if name == "sft":  # the same labels, since the plain template has no generation markers
        rows = [supervised_row(row, chat) for row in encode(list(map(dialogue, rows)), chat)]
    set_seed(42)
    if name == "reward":
        auto, head, task = AutoModelForSequenceClassification, {"num_labels": 1}, "SEQ_CLS"
    else:
        auto, head, task = AutoModelForCausalLM, {}, "CAUSAL_LM"
    options |= {"use_cpu": True, "bf16": False, "num_train_epochs": 1, "report_to": "none"}
    trainer = getattr(library, f"{title}Trainer")(
        model=auto.from_pretrained(MODEL, dtype="float32", **head),
        args=getattr(library, f"{title}Config")(str(folder), **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=16, task_type=task),
        **({"reward_funcs": reward} if name == "rloo" else {}),
    )
    trainer.train()
    return trainer


def measure(side, *arguments):
    with TemporaryDirectory() as folder:
        last = side(*arguments, Path(folder)).state.log_history[-1]
    return last["train_runtime"], last["train_loss"], megabytes()


def small_reward_model(folder):
    """Too small to matter, so that the times are the policy's."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig

    from lm_guise.models.chat import Chat

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=49152, num_labels=1, num_hidden_layers=1, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    Chat(AutoTokenizer.from_pretrained(MODEL)).tokenizer.save_pretrained(folder)
    return folder


def main(data, names):
    rows = [entry.dialogue.as_row() for entry in read_dialogues(data, replies=2)[0][:ROWS]]
    for name in names:
        if name == "rloo":
            runs = [(ours, FAST | batch(4, 16)), (stock, FAST | batch(4, 16))]
            runs = [(side, options | RLOO) for side, options in runs]
        else:
            runs = [(ours, FAST | batch(1)), (stock, FAST | batch(1)), (stock, batch(4))]
        if name == "sft":  # SFT's rows have nothing to share, so a larger batch might win
            runs.insert(2, (stock, FAST | batch(4)))
        first = None
        with TemporaryDirectory() as folder:
            reward = small_reward_model(folder) if name == "rloo" else None
            for side, options in runs:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds, loss, peak = pool.apply(measure, (side, name, rows, reward, options))
                first = first or seconds
                print(
                    f"RESULT {name}, {side.__name__}, {options}: {seconds:.1f} s "
                    f"({seconds / first:.1f}x), loss {loss:.4f}, peak {peak:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("names", nargs="+", choices=["sft", "dpo", "orpo", "reward", "rloo"])
    main(*vars(parser.parse_args()).values())
