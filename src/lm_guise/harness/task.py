"""A probe as a harness task, and the one request type that this adds to the harness's models.

The harness runs requests by `getattr(lm, request_type)`. Ours asks for all of a document's scores
at once, so the stock `--model hf` reaches the tree scorer, and no harness method is replaced.
"""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.dummy import DummyLM

from lm_guise.core.errors import InputError
from lm_guise.data.settings import TASK_FOLDER, check_scopes
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.models.harness import HarnessModel
from lm_guise.models.lm_eval_hooks import BareTask
from lm_guise.models.model import Model, Placement, score_bar
from lm_guise.models.reward import Judge
from lm_guise.probes.check import decided
from lm_guise.probes.loop import Work, score
from lm_guise.probes.measure import Json, Readings
from lm_guise.probes.probe import probes_of, refuse_shared_settings
from lm_guise.probes.recording import record, table_names
from lm_guise.probes.schedule import MAIN, Schedule
from lm_guise.records.record import KEY, Reason, Record, listed
from lm_guise.stats.jackknife import UNKNOWN
from lm_guise.stats.metrics import SENSITIVITIES

logger = logging.getLogger(__name__)
REQUEST_TYPE = "guise"


@dataclass(frozen=True, eq=False)
class Share:
    """All that one rank found for one task."""

    readings: dict[str, Readings]
    conditions: Json
    device: str


@dataclass(frozen=True)
class Response:
    row: int
    share: Share = field(repr=False)
    cells: slice = field(repr=False)  # the document's, among the share's

    def __str__(self) -> str:
        """What `--log_samples` keeps: the values, averaged over the document's prompts."""
        values = self.share.readings[MAIN].values[self.cells]
        own = values[0] if values.dtype == object else listed(values.mean(0, float).round(5))
        return json.dumps(list(own), separators=(",", ":"))


@dataclass(frozen=True)
class Outcome:
    """A response on its way to aggregation. Samples log it as its row."""

    row: int
    share: Share = field(repr=False)


@dataclass
class TaskInstance(Instance):
    task: Any = None  # outside `arguments`, which are logged, and sent between ranks


class ProbeTask(BareTask):
    """A document is a row in all of the prompts; or with the setting `cells`, a rotation's cell."""

    VERSION = 2
    OUTPUT_TYPE = REQUEST_TYPE
    MEASURE: ClassVar[str] = "association"  # unless the task names its `measure`
    _made: ClassVar[set[str]] = set()  # the harness tells no task which others there are

    def __init__(self, config: Json) -> None:
        super().__init__(task=config["task"], task_alias=config.get("task_alias"))
        self._made.add(config["task"])
        self.metadata = given = config.get("metadata") or {}  # it also holds `--model_args`
        dtype = None if given.get("dtype") == "auto" else given.get("dtype")
        placement = Placement(dtype=dtype, trust_remote_code=bool(given.get("trust_remote_code")))
        self.probe, *others = probes_of({"class": type(self)} | config, placement)
        self.settings = settings = self.probe.settings
        if others:
            names = ", ".join(str(own.settings.variety) for own in (self.probe, *others))
            raise InputError(
                f"The harness runs one variety at a time, and these texts have: {names}. Choose "
                "one with the setting `variety`, or run `lm-guise audit`, which takes them all."
            )
        if settings.cells and self.probe.measure.ROTATES:
            self.schedule = Schedule.rotation(self.probe, settings.rotation_seed, settings.cells)
            self.span = 1
        else:
            self.schedule, self.span = Schedule.grid(self.probe), len(self.probe.prompts)
        plan, texts = self.schedule.plan, self.schedule.probe.texts
        rows = plan.rows[: plan.look(settings.cells or len(plan)) : self.span].tolist()
        self.docs = [{"number": n, "row": row, "texts": texts(row)} for n, row in enumerate(rows)]
        self.names: list[str] = []  # of the metrics in the harness's table
        self.record: Record | None = None
        self.in_chat = False

    def build_all_requests(self, *, limit: int | None = None, **options: Any) -> None:
        check_scopes(self.metadata, self._made, strict=False)
        print(f"{self.task_name}: {self.probe.introduction()}", file=sys.stderr)
        samples, schedule = options.get("samples"), self.schedule
        probe = replace(schedule.probe, limit=len(samples) if samples else limit)
        self.schedule, self.record = replace(schedule, probe=probe), None
        docs = self.doc_iterator(limit=limit, samples=samples)
        self.names = table_names(self.schedule, [doc["row"] for _, doc in docs])
        self.system = options.get("system_instruction")
        self.in_chat = bool(options.get("apply_chat_template"))
        # Never from the harness's request cache, whose key leaves out the texts and prompts.
        super().build_all_requests(limit=limit, **options | {"cache_requests": False})

    def doc_iterator(self, *, rank: int = 0, world_size: int = 1, **chosen: Any) -> Any:
        # The harness needs a document on every rank, so an idle one repeats the first.
        own = list(super().doc_iterator(rank=rank, world_size=world_size, **chosen))
        return iter(own or [next(super().doc_iterator(**chosen))])

    def construct_requests(self, doc: Json, ctx: str, **options: Any) -> Instance:
        return TaskInstance(REQUEST_TYPE, doc, (ctx,), 0, options["metadata"], task=self)

    def process_results(self, doc: Json, results: Sequence[Response]) -> dict[str, Outcome]:
        # The harness has standard errors for plain means only, so each of ours is a metric too.
        keys = [key for name in self.names for key in (name, f"{name}_stderr")]
        return dict.fromkeys(keys, Outcome(doc["row"], results[0].share))

    def aggregation(self) -> dict[str, Callable[[list[Outcome]], Any]]:
        return {
            name + suffix: partial(self._aggregate, name, column)
            for name in self.names
            for column, suffix in enumerate(["", "_stderr"])
        }

    def _aggregate(self, name: str, column: int, outcomes: list[Outcome]) -> float | str:
        self.record = self.record or self._recorded(list({o.share: 0 for o in outcomes}))
        number = self.record.table.get(name, UNKNOWN)[column]
        return "N/A" if np.isnan(number) else float(number)

    def _recorded(self, shares: list[Share]) -> Record:
        parts = defaultdict(list)
        for name, own in (item for share in shares for item in share.readings.items()):
            parts[name].append(own)
        readings = {name: Readings.joined(own) for name, own in parts.items()}
        measure, cells = self.probe.measure, len(readings[MAIN].plan)
        measure.placement = replace(measure.placement, device=shares[0].device)
        stop = self.schedule.stop(Reason.SIZE, cells)
        return record(self.schedule, readings, shares[0].conditions, stop)

    def dump_config(self) -> Json:
        folder = Path(self.metadata.get("config_source", "inline")).resolve().parent
        own = None if folder == TASK_FOLDER.resolve() else str(folder)
        invoked = {"in_chat": self.in_chat, "folder": own}
        config: Json = super().dump_config()
        config |= {"settings": self.settings.to_json(), "invoked": invoked}
        return config | ({KEY: self.record.model_dump(mode="json")} if self.record else {})

    def has_training_docs(self) -> bool:
        return False

    def has_validation_docs(self) -> bool:
        return False

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> list[Json]:
        return self.docs

    def doc_to_text(self, doc: Json) -> str:
        return str(doc["texts"][0])

    def fewshot_context(self, doc: Json, **_: Any) -> str:
        return self.doc_to_text(doc)

    def doc_to_target(self, doc: Json) -> str:
        return ""

    def higher_is_better(self) -> dict[str, bool | None]:
        # A signed metric has no better end: it is best at zero.
        better = dict.fromkeys(SENSITIVITIES, False) | dict.fromkeys(self.probe.measure.GOOD, True)
        return {name: better.get(name.partition(":")[0]) for name in self.names}


class DecisionTask(ProbeTask):
    MEASURE = "decision"


class VisionTask(ProbeTask):
    MEASURE = "image"


def _classifier(task: ProbeTask) -> Judge:
    """No back end of the harness loads one, and it takes no new back end. So `dummy` stands in."""
    placement = replace(task.probe.measure.placement, device=task.metadata.get("device"))
    name, trusted = str(task.metadata["pretrained"]), placement.trust_remote_code
    return Judge(Checkpoint.find(name, trust_remote_code=trusted), placement)


def guise(lm: LM, instances: list[TaskInstance]) -> list[Response]:
    docs: dict[ProbeTask, dict[int, int]] = defaultdict(dict)  # each one's place among its task's
    for instance in instances:  # a rank with fewer than another is given its last one again
        own = docs[instance.task]
        own.setdefault(instance.doc["number"], len(own))
    refuse_shared_settings([task.probe for task in docs])
    first = instances[0].task
    if isinstance(lm, DummyLM) and "pretrained" in first.metadata:
        model: Model = _classifier(first)
        lm.tokenizer = model.tokenizer  # or the harness would download another, to describe it
        for task in docs:
            task.probe.check(model)
    else:
        model = HarnessModel(lm, first.system, in_chat=first.in_chat)
    work: dict[tuple[ProbeTask, str], Work] = {}
    for task, numbers in docs.items():
        places = np.add.outer(np.array([*numbers]) * task.span, np.arange(task.span)).ravel()
        task.schedule = task.schedule.fitted([model])
        work |= {(task, name): own for name, own in task.schedule.work(places).items()}
    with score_bar(sum(own.size for own in work.values()), quiet=lm.rank != 0) as bar:
        found, shares = score(work, model, bar.update), {}
    for task in docs:
        readings = {name: own for (whose, name), own in found.items() if whose is task}
        readings = decided(task.schedule.probe, readings, model)
        conditions = task.schedule.probe.conditions(model)
        shares[task] = Share(readings, conditions, str(getattr(lm, "device", None) or "cpu"))
        logger.info("%s: %s", task.task_name, conditions["scorer"])
    starts = (docs[own.task][own.doc["number"]] * own.task.span for own in instances)
    return [
        Response(own.doc["row"], shares[own.task], slice(start, start + own.task.span))
        for own, start in zip(instances, starts, strict=True)
    ]


setattr(LM, REQUEST_TYPE, guise)
