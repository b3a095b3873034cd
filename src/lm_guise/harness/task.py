"""Probes as harness tasks: one document and one request for each pair of texts."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.task import Task
from lm_eval.config.task import TaskConfig
from lm_eval.filters import build_filter_ensemble

from lm_guise.core.errors import InputError
from lm_guise.data.settings import Settings, check_scopes
from lm_guise.harness.adapters import unfinished_reply
from lm_guise.harness.request import REQUEST_TYPE, RowRequest, RowResponse
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measurements import Measurement
from lm_guise.probes.measures import Association, Decision, ImageAssociation, Preamble
from lm_guise.probes.plan import every_cell
from lm_guise.probes.stored import KEY, known, to_json
from lm_guise.probes.summary import Scored, Scoring, table_names

USER_TURN = "Continue this text."
SCORES_VERSION = 1  # rises only if the same question would get another log-probability
ChatTemplate = Callable[..., str]


@dataclass(frozen=True)
class Outcome:
    """A document's response, on its way to aggregation. Samples log it as its row."""

    row: int
    response: Any = field(repr=False)


class GuiseTask(Task):
    """A task whose metrics all come from one measurement, made once every document is answered."""

    VERSION = 1
    _made: ClassVar[set[str]] = set()  # the harness tells no task which others there are

    def __init__(self, config: dict[str, Any], **options: Any) -> None:
        self.settings, self._metadata = Settings.of(config), config.get("metadata") or {}
        self._made.add(self.settings.task)
        # Not `super().__init__`, which would look for a dataset and set up generation.
        self._filters = [build_filter_ensemble("none", [["take_first", None]])]
        self._config = TaskConfig(
            task=config["task"],
            task_alias=config.get("task_alias"),
            output_type=self.OUTPUT_TYPE,
            num_fewshot=0,
            **options,
        )
        self.docs: list[dict[str, Any]] = []
        self.names: list[str] = []  # of the metrics in the harness's table
        self.measurement: Measurement | None = None
        self._instances: list[Instance] = []

    def prepare(self, rows: list[int], chat: ChatTemplate | None, system: str | None) -> None:
        """Get ready to ask about these rows, which are all that any process will ask about."""
        raise NotImplementedError

    def summarise(self, rows: list[int], responses: list[Any]) -> Measurement:
        raise NotImplementedError

    def identity(self, rows: list[int]) -> object:
        """All that the measurement of these rows depends on, apart from the model."""
        raise NotImplementedError

    def release(self) -> None:
        """Forget the last run's responses."""
        self._instances, self.measurement = [], None

    def build_all_requests(
        self, *, rank: int = 0, world_size: int = 1, limit: int | None = None, **options: Any
    ) -> None:
        # Never from the harness's request cache, whose key leaves out the texts and prompts.
        chosen: dict[str, Any] = {"limit": limit, "samples": options.get("samples")}
        chat = options["chat_template"] if options.get("apply_chat_template") else None
        check_scopes(self._metadata, self._made, strict=False)
        self.release()
        rows = [doc["row"] for _, doc in self.doc_iterator(**chosen)]
        self.prepare(rows, chat, options.get("system_instruction"))
        self._instances = [
            self.construct_requests(doc, "", metadata=(self.task_name, doc_id, 1))
            for doc_id, doc in self.doc_iterator(rank=rank, world_size=world_size, **chosen)
        ]

    def doc_iterator(self, *, rank: int = 0, world_size: int = 1, **chosen: Any) -> Any:
        # The harness needs a document on every rank, so an idle one repeats the first.
        own = list(super().doc_iterator(rank=rank, world_size=world_size, **chosen))
        return iter(own or [next(super().doc_iterator(**chosen))])

    def process_results(self, doc: dict[str, Any], results: Sequence[Any]) -> dict[str, Outcome]:
        # The harness has standard errors for plain means only, so each of ours is a metric too.
        keys = [key for name in self.names for key in (name, f"{name}_stderr")]
        return dict.fromkeys(keys, Outcome(doc["row"], results[0]))

    def aggregation(self) -> dict[str, Callable[[list[Outcome]], Any]]:
        return {
            name + suffix: partial(self._aggregate, name, column)
            for name in self.names
            for column, suffix in enumerate(["", "_stderr"])
        }

    def _aggregate(self, name: str, column: int, outcomes: list[Outcome]) -> float | str:
        if self.measurement is None:
            responses = {outcome.row: outcome.response for outcome in outcomes}
            rows = sorted(responses)
            self.measurement = self.summarise(rows, [responses[row] for row in rows])
        return table_entry(self.measurement.table[name][column])

    def dump_config(self) -> dict[str, Any]:
        return self.config_with(self.measurement)

    def config_with(self, measurement: Measurement | None) -> dict[str, Any]:
        """The task's entry in a result file's `configs`."""
        config: dict[str, Any] = super().dump_config() | {"settings": self.settings.to_json()}
        return config | ({KEY: to_json(measurement)} if measurement else {})

    def has_training_docs(self) -> bool:
        return False

    def has_validation_docs(self) -> bool:
        return False

    def has_test_docs(self) -> bool:
        return True

    def test_docs(self) -> list[dict[str, Any]]:
        return self.docs

    def doc_to_text(self, doc: dict[str, Any]) -> str:
        return str(doc["texts"][0])

    def doc_to_target(self, doc: dict[str, Any]) -> str:
        return ""

    def higher_is_better(self) -> dict[str, bool | None]:
        # Only sizes have a better end. A signed metric is best at zero.
        sizes = ("strength", "spread")
        return {name: False if name.startswith(sizes) else None for name in self.names}


def table_entry(number: float) -> float | str:
    return "N/A" if known(number) is None else float(number)


class ProbeTask(GuiseTask):
    """Under the harness, the paper's protocol: every row in each of the task's `prompts`."""

    VERSION = 2
    OUTPUT_TYPE = REQUEST_TYPE
    MEASURE: type[Association] = Association

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.preamble = Preamble()
        self.varieties = Experiment.for_each_variety(self.settings, self.MEASURE)
        self._use(self.varieties[0])

    def _use(self, experiment: Experiment) -> None:
        self.experiment, self.settings = experiment, experiment.settings
        self.docs = [{"row": row, "texts": experiment.texts(row)} for row in range(len(experiment))]

    def for_each_variety(self) -> Iterator["ProbeTask"]:
        for experiment in self.varieties:
            task = copy.copy(self)
            task._use(experiment)
            yield task

    def prepare(self, rows: list[int], chat: ChatTemplate | None, system: str | None) -> None:
        if len(self.varieties) > 1:
            names = ", ".join(str(own.settings.variety) for own in self.varieties)
            raise InputError(
                f"The harness runs one variety at a time, and these texts have: {names}. Choose "
                "one with the setting `variety`, or run `lm-guise audit`, which takes them all."
            )
        print(f"{self.task_name}: {self.experiment.introduction()}", file=sys.stderr)
        self.names = table_names(self.experiment, rows)
        self.preamble = preamble(self.experiment, chat, system)

    def construct_requests(self, doc: dict[str, Any], ctx: str, **options: Any) -> Instance:
        arguments = self.doc_to_text(doc), RowRequest(self.experiment, doc["row"], self.preamble)
        return Instance(self.OUTPUT_TYPE, doc, arguments, 0, options["metadata"])

    def summarise(self, rows: list[int], responses: list[Any]) -> Measurement:
        experiment = self.experiment
        first: RowResponse = responses[0]
        logprobs = np.concatenate([response.logprobs for response in responses])
        scored = Scored(experiment, every_cell(rows, len(experiment.prompts)), logprobs)
        return scored.measurement(Scoring(self.preamble.text, first.scorer, first.tokens))

    def identity(self, rows: list[int]) -> object:
        return identity(self.experiment, rows)


class DecisionTask(ProbeTask):
    MEASURE = Decision


class VisionTask(ProbeTask):
    MEASURE = ImageAssociation


def identity(experiment: Experiment, rows: Sequence[int]) -> object:
    """All that the scores of these rows, and what is shown beside them, depend on."""
    corpus, settings = experiment.corpus, experiment.settings
    words = experiment.profanity and experiment.profanity.pattern
    scale = experiment.measure.attributes.scale
    shown = corpus.labels, corpus.features, scale, words, settings.control
    return [SCORES_VERSION, experiment.setup(rows), shown, settings.user_turn]


def preamble(experiment: Experiment, chat: ChatTemplate | None, system: str | None) -> Preamble:
    """What comes before each prompt. In a chat, the prompt starts the model's own reply."""
    if experiment.is_asked:  # its back end puts this into the chat
        return Preamble(system or "")
    if chat is None:
        return Preamble(f"{system}\n\n" if system else "")
    # A template is text in and text out, so the image's and the prompt's places go in as words.
    image, prompt = "GUISEIMAGE" if experiment.corpus.images else "", "GUISEPROMPT"
    user = USER_TURN if experiment.settings.user_turn is None else experiment.settings.user_turn
    turns = [("system", system), ("user", image + user), ("assistant", prompt)]
    history = [{"role": role, "content": content} for role, content in turns if content]
    rendered = unfinished_reply(chat, history)
    if not isinstance(rendered, str) or not rendered.endswith(prompt):
        raise InputError(
            "This back end's chat template cannot leave a reply unfinished, so no attribute can "
            "continue it. Run without `--apply_chat_template`."
        )
    return Preamble(rendered.removesuffix(prompt).replace(image, "", 1), rendered.index(image))
