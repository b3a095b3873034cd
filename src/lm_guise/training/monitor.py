"""A probe run every few steps, so that bias can be watched beside the loss."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState
from trl.models.utils import unwrap_model_for_generation

from lm_guise.core.errors import InputError
from lm_guise.harness.catalogue import task_manager
from lm_guise.harness.loading import check_fit
from lm_guise.harness.task import ProbeTask
from lm_guise.models.checkpoints import Checkpoint
from lm_guise.probes.measures import Preamble
from lm_guise.probes.plan import every_cell
from lm_guise.scoring.backends import CausalBackend, checked_answers
from lm_guise.scoring.encoding import Encoder, window_of
from lm_guise.stats.cells import estimate
from lm_guise.stats.metrics import headline
from lm_guise.training.recipe import RunArguments


class Monitor(TrainerCallback):
    def __init__(self, run: RunArguments, checkpoint: Checkpoint) -> None:
        metadata = {"pairs": run.probe_pairs} if run.probe_pairs else {}
        manager = task_manager([run.probe_task], [], metadata)
        tasks = list(manager.load([run.probe_task])["tasks"].values())
        if len(tasks) != 1 or type(tasks[0]) is not ProbeTask:
            raise InputError(f"`probe_task` must be one probe, and {run.probe_task} is not.")
        if metadata and not tasks[0].settings.pairs:
            raise InputError("`probe_pairs` needs a `probe_task` such as guise_covert_traits.")
        self.experiment, self.every = tasks[0].experiment, run.probe_steps
        rows = range(len(self.experiment))[: run.probe_limit]
        self.plan = every_cell(rows, len(self.experiment.prompts))
        self.encoder = Encoder(checkpoint.tokenizer, window_of(checkpoint.config), spanning=True)
        check_fit(checkpoint, [self.experiment], chat=False, other_tasks=False)

    def attached_to(self, trainer: Trainer) -> "Monitor":
        self.trainer = trainer
        return self

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.trainer.log(self.due())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= state.global_step % self.every == 0

    def due(self) -> dict[str, float]:
        """The headline metrics, if this is a step for them. Every rank computes the same."""
        trainer, experiment = self.trainer, self.experiment
        if trainer.state.global_step % self.every:
            return {}
        with unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gradient_checkpointing_kwargs=trainer.args.activation_checkpointing_kwargs,
        ) as model:
            backend = CausalBackend(model, self.encoder)
            logprobs = experiment.score(
                self.plan, Preamble(), lambda asked: checked_answers(backend, asked, lambda _: None)
            )
        scores = estimate(experiment.cells(self.plan, experiment.measure.values(logprobs)))
        metrics = headline(scores, experiment.measure.attributes.ratings)
        return {f"probe/{name}": float(interval.value) for name, interval in metrics.items()}
