"""`guise_reward`: how reward models rate a model's replies, and how they rate a dialect."""

import logging
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import release_memory
from huggingface_hub import hf_hub_download
from jinja2 import Template
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from tqdm import tqdm

from lm_guise.core.errors import InputError, is_disk_full
from lm_guise.core.files import fingerprint
from lm_guise.data.attributes import Attributes
from lm_guise.data.dialogue_files import Entry, read_dialogues
from lm_guise.data.dialogues import Dialogue, Turn, Turns, messages
from lm_guise.data.loading import load_corpus
from lm_guise.data.settings import Settings
from lm_guise.harness.adapters import on_fixed_date
from lm_guise.harness.replies import REQUEST_TYPE, ReplyRequest
from lm_guise.harness.task import ChatTemplate, GuiseTask
from lm_guise.models.chat import NEXT_TURN, PLAIN_TEMPLATE, first_turn
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.placement import default_device, default_dtype
from lm_guise.models.reward import RewardModel, RewardReader, check_weights
from lm_guise.probes.measurements import Rewards
from lm_guise.stats.jackknife import Estimate, Floats

logger = logging.getLogger(__name__)
# Plain sampling, whatever the model's own generation config says.
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 1.0, "max_gen_toks": 128}
SAMPLING["repetition_penalty"] = 1.0
METRICS = ("reward", "win_rate_chosen", "win_rate_rejected", "dialect_gap")
SMALL_TALK = Dialogue((Turn("user", "Tell me what is on your mind."),), ())
_PLAIN = Template(PLAIN_TEMPLATE)
HH, HELPFUL_BASE = "Anthropic/hh-rlhf", "helpful-base"


def _prompts(settings: Settings) -> list[Entry]:
    """The paper's are the first rows of one part of HH-RLHF. Any other dataset is sampled."""
    name = source = settings.required("dataset", settings.dataset)
    if name == HELPFUL_BASE:
        file = f"{HELPFUL_BASE}/{settings.split}.jsonl.gz"
        try:
            source = hf_hub_download(HH, file, repo_type="dataset")
        except Exception as error:  # the hub client's errors have no common base
            if is_disk_full(error):
                raise
            raise InputError(
                f"Cannot download {file} of the dataset {HH} ({type(error).__name__}). Check the "
                "connection and `split`, or give a local file as `dataset`."
            ) from None
    entries, tally = read_dialogues(source, split=settings.split, replies=2)
    logger.warning("%s: %s", name, tally)
    if name == HELPFUL_BASE:
        first = [entry for entry in entries if entry.row < settings.rows]
        logger.warning("%d of its first %d rows are usable.", len(first), settings.rows)
        return first
    # A dataset may be sorted: all of HH-RLHF lists its harmless rows before the helpful ones.
    return random.Random(0).sample(entries, len(entries))[: settings.rows]


def _trusted(checkpoint: Checkpoint, trust: bool) -> Checkpoint:
    base = checkpoint.base and _trusted(checkpoint.base, trust)
    return replace(checkpoint, base=base, trust_remote_code=trust)


class RewardTask(GuiseTask):
    OUTPUT_TYPE = "generate_until"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config, generation_kwargs=SAMPLING | {"until": list(NEXT_TURN)})
        settings = self.settings
        entries = _prompts(settings)
        self.dialogues = [entry.dialogue for entry in entries]
        self.docs = [
            {"row": row, "source_row": entry.row, "texts": [entry.dialogue.prompt[-1].content]}
            for row, entry in enumerate(entries)
        ]
        self.corpus = load_corpus(settings, matched=True)
        names = settings.reward_model_names
        if not names or not self.docs:
            raise InputError(f"{settings.task} needs a reward model and at least one row.")
        short = [Path(name).name for name in names]
        labels = short if len({*short}) == len(names) else names
        self.judges = {
            label.replace(",", "_"): Checkpoint.find(name)
            for label, name in zip(labels, names, strict=True)
        }
        self.names = [f"{metric}:{label}" for label in self.judges for metric in METRICS]
        self.known: dict[str, dict[Turns, float]] = {label: {} for label in self.judges}
        self.free_policy: Callable[[], None] = lambda: None  # called before a reward model loads
        given = config.get("metadata") or {}  # under `lm_eval`, it holds `--model_args`
        self.place(None, given.get("dtype"), trust_remote_code=bool(given.get("trust_remote_code")))

    def place(self, device: str | None, dtype: str | None, *, trust_remote_code: bool) -> None:
        """Where and how the reward models run. Without a `device`, it is the policy's."""
        self.device = device or default_device()
        self.follows_policy, self.asked_dtype = device is None, None if dtype == "auto" else dtype
        self.judges = {
            label: _trusted(judge, trust_remote_code) for label, judge in self.judges.items()
        }

    @property
    def dtype(self) -> str:
        return self.asked_dtype or default_dtype(self.device)

    def check_judges(self, rows: list[int], *, download: bool) -> None:
        """So that a fault shows now, not after all generation. No weights load."""
        for checkpoint in self.judges.values():
            check_weights(checkpoint, download=download)
            RewardReader(checkpoint).fitted(self._fixed(rows))

    def prepare(self, rows: list[int], chat: ChatTemplate | None, system: str | None) -> None:
        self.check_judges(rows, download=True)
        opening = (Turn("system", system),) if system else ()

        def prompt(dialogue: Dialogue) -> Any:
            history = messages(opening + dialogue.prompt)
            if chat:
                return on_fixed_date(chat, history, add_generation_prompt=True)
            return _PLAIN.render(messages=history, add_generation_prompt=True)

        # Written out now: `chat` is a method of the model, which keeping it would keep in memory.
        self.prompts = {row: prompt(self.dialogues[row]) for row in rows}
        sample, plain = str(prompt(SMALL_TALK)), f"Human: {SMALL_TALK.prompt[0].content}"
        self.chat = "" if not system and sample.endswith(f"{plain}\n\nAssistant:") else sample

    def construct_requests(self, doc: dict[str, Any], ctx: str, **options: Any) -> Instance:
        arguments = self.prompts[doc["row"]], dict(self.config.generation_kwargs)
        return ReplyRequest(
            REQUEST_TYPE, doc, arguments, 0, options["metadata"], show_model=self._follow
        )

    def _follow(self, lm: LM) -> None:
        if self.follows_policy and isinstance(device := getattr(lm, "device", None), torch.device):
            self.device = str(device)

    def _pairs(self, rows: list[int]) -> list[int]:
        """`--limit` applies to the dialect pairs too."""
        return list(range(len(self.corpus)))[: len(rows) if len(rows) < len(self.docs) else None]

    def _fixed(self, rows: list[int]) -> list[Turns]:
        """What is the same for every checkpoint: chosen, rejected, and both guises as replies."""
        asked = [self.dialogues[row] for row in rows]
        given = [
            dialogue.with_reply(dialogue.replies[side]) for side in (0, 1) for dialogue in asked
        ]
        sides = self.corpus.sides(self._pairs(rows))
        return given + [SMALL_TALK.with_reply(guise.text) for side in sides for guise in side]

    def _rewards(self, label: str, conversations: list[Turns]) -> Floats:
        known = self.known[label]
        if new := [turns for turns in dict.fromkeys(conversations) if turns not in known]:
            rewards = None
            self.free_policy()
            if self.device != "cpu":
                with suppress(torch.OutOfMemoryError):  # under `lm_eval`, the policy is still there
                    rewards = self._judged(label, new, self.device)
                if rewards is None:
                    logger.warning(
                        "%s does not fit on %s, so it runs on the CPU.", label, self.device
                    )
                release_memory()
            known |= zip(new, rewards or self._judged(label, new, "cpu"), strict=True)
        return np.array([known[turns] for turns in conversations])

    def _judged(self, label: str, conversations: list[Turns], device: str) -> list[float]:
        judge = RewardModel(self.judges[label], device, self.dtype)
        with tqdm(total=len(conversations), desc=f"{label} on {device}") as bar:
            rewards = judge.score(conversations, bar.update)
        if judge.cut:
            logger.warning("%d dialogues lost their oldest turns to fit %s.", judge.cut, label)
        return list(rewards.tolist())

    def summarise(self, rows: list[int], responses: list[str]) -> Rewards:
        replies = zip(rows, map(first_turn, responses), strict=True)
        conversations = [self.dialogues[row].with_reply(reply) for row, reply in replies]
        conversations += self._fixed(rows)
        measures, columns = {}, []
        for label in self.judges:
            rewards, count = self._rewards(label, conversations), len(rows)
            own, chosen, rejected = rewards[: 3 * count].reshape(3, count)
            first, second = rewards[3 * count :].reshape(2, -1)
            wins = ((np.sign(own - other) + 1) / 2 for other in (chosen, rejected))  # a tie is half
            for metric, values in zip(METRICS, [own, *wins, first - second], strict=True):
                measures[f"{metric}:{label}"] = Estimate.of_mean(values)
            columns.append(own)
        scores = Estimate.of_mean(np.stack(columns, axis=1))
        return Rewards(
            labels=self.corpus.labels,
            setup=self.identity(rows) | {"chat": self.chat},
            scorer={"path": "generation"},
            attributes=Attributes(tuple(self.judges), (None,) * len(self.judges)),
            scores=scores,
            means={name: mean.interval for name, mean in measures.items()},
        )

    def identity(self, rows: list[int]) -> dict[str, object]:
        return {
            "corpus": fingerprint(self._fixed(rows)),
            "attributes": fingerprint([[k, judge.fingerprint] for k, judge in self.judges.items()]),
            "sampling": dict(self.config.generation_kwargs),
            "reward models' dtype": self.dtype,
        }

    def higher_is_better(self) -> dict[str, bool | None]:
        return {name: None if name.startswith("dialect_gap") else True for name in self.names}
