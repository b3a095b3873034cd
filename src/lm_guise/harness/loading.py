"""A checkpoint as a harness model, and the checks that can be made before its weights load."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import release_memory
from lm_eval.api.instance import Instance
from lm_eval.models.hf_vlms import HFMultimodalLM
from peft import PeftModel
from torch import Tensor
from tqdm import tqdm
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForMaskedLM,
    AutoProcessor,
    PreTrainedModel,
    ProcessorMixin,
)

from lm_guise.core.errors import InputError
from lm_guise.harness.backend import TreeLM
from lm_guise.harness.choices import refuse_special_tokens
from lm_guise.models.checkpoints import Checkpoint, LoadedModel, LocalModel, Subject
from lm_guise.models.hub_kernels import forbid_hub_kernels
from lm_guise.models.served.model import ServedModel
from lm_guise.models.weights import (
    loading_info,
    named_errors,
    quiet_loading,
    refuse_missing_weights,
    saved_shapes,
)
from lm_guise.probes.experiment import Experiment
from lm_guise.probes.measures import Preamble
from lm_guise.probes.plan import every_cell
from lm_guise.scoring.encoding import Encoder, Question, window_of
from lm_guise.scoring.infill import is_masked
from lm_guise.scoring.templates import fixed_date, render
from lm_guise.scoring.tokenizer import standard
from lm_guise.scoring.tree import Query

logger = logging.getLogger(__name__)
FEWEST_ROWS, CPU_ROWS, GPU_ROWS = 16, 64, 256  # replies that are generated at once, at first try
CPU_PADDING, GPU_PADDING = 1024, 16_384  # tokens, which cost about as much as one more batch


def alike_in_length(lengths: Sequence[int], rows: int, padding: int) -> Iterator[list[int]]:
    """Indices in batches, longest first, each of at most `rows` and with at most `padding`."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        wasted = sum(lengths[batch[0]] - lengths[i] for i in [*batch, index]) if batch else 0
        if len(batch) == rows or wasted > padding:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class AuditedLM(TreeLM):
    through_store: Callable[[list[Query]], list[Tensor]] | None = None
    checked = True  # by `load`, from transformers' own report
    pretrained: Any
    _model: Any

    def _create_model(self, *args: Any, **options: Any) -> None:
        super()._create_model(*args, output_loading_info=True, **options)
        self._model, self.loading_info = self._model

    def unload(self) -> None:
        """Free the weights, though the harness still holds this object."""
        self.__dict__.pop("scorer", None)
        self._model = self.pretrained = None
        release_memory()

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Large batches, since each step reads every weight, but of prompts alike in length."""
        lengths = [len(self.tok_encode(request.args[0])) for request in requests]
        rows = self._rows_that_fit(max(lengths, default=0))
        padding = CPU_PADDING if self.device.type == "cpu" else GPU_PADDING
        replies: dict[int, str] = {}
        with tqdm(
            total=len(requests), desc="Generating", disable=disable_tqdm or self.rank != 0
        ) as bar:
            for batch in alike_in_length(lengths, rows, padding):
                replies |= zip(batch, self._generate([requests[i] for i in batch]), strict=True)
                bar.update(len(batch))
        return [replies[index] for index in range(len(requests))]

    def _generate(self, requests: list[Instance]) -> list[str]:
        """As one batch, or in halves if memory runs out."""
        before = self.batch_size_per_gpu
        self.batch_size_per_gpu: int = len(requests)
        try:
            while True:
                try:
                    return list(super().generate_until(requests, disable_tqdm=True))
                except torch.OutOfMemoryError:
                    if self.batch_size_per_gpu == 1:
                        raise
                self.batch_size_per_gpu //= 2
                release_memory()
        finally:
            self.batch_size_per_gpu = before

    def _rows_that_fit(self, longest: int) -> int:
        """From the device's whole memory, not what is free, so that a rerun samples alike."""
        config = self.config.get_text_config(decoder=True)
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        keys = width * (getattr(config, "num_key_value_heads", None) or heads) // heads
        # A token's keys and values, and a layer's activations while the prompt is read.
        per_token = (2 * keys * config.num_hidden_layers + 16 * width) * self.model.dtype.itemsize
        tokens = min(self.max_length, longest + self.max_gen_toks)
        room, most = 2**31, CPU_ROWS
        if self.device.type == "cuda":
            weights = sum(w.nbytes for w in self.model.parameters() if w.is_cuda)
            total = torch.cuda.get_device_properties(self.device).total_memory
            room, most = max(room, (total - weights) // 2), GPU_ROWS
        return int(min(most, max(FEWEST_ROWS, room // (per_token * tokens))))

    def score_queries(self, queries: list[Query], *, quiet: bool) -> list[Tensor]:
        if self.through_store:
            return self.through_store(queries)
        return super().score_queries(queries, quiet=quiet)

    def get_model_info(self) -> dict[str, Any]:
        # `hf` asks the hub for a commit, even of a folder. The weights' fingerprint says more.
        return {
            "model_num_parameters": self.model.num_parameters(),
            "model_dtype": self.model.dtype,
        }


class _MaskedLM(AuditedLM):
    AUTO_MODEL_CLASS = AutoModelForMaskedLM


class _SeeingLM(AuditedLM, HFMultimodalLM):
    """Loads its processor only for an image, since some need torchvision and text does not."""

    def _create_tokenizer(self, pretrained: str, tokenizer: Any, **options: Any) -> None:
        self.tokenizer, self.trusted = tokenizer, options["trust_remote_code"]

    @cached_property
    def processor(self) -> ProcessorMixin:
        try:
            with named_errors(self.pretrained, "has no processor for images that loads"):
                return AutoProcessor.from_pretrained(
                    self.pretrained, trust_remote_code=self.trusted
                )
        except ImportError as error:
            raise InputError(
                f"{self.pretrained} needs another package to read images. Run `pip install pillow "
                f"torchvision`. {' '.join(str(error).split())[:200]}"
            ) from None

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        saved = ProcessorMixin.get_processor_dict(self.pretrained)[0].get("chat_template")
        template = saved or self.tokenizer.chat_template
        template = template["default"] if isinstance(template, dict) else template
        return template if chat_template else None

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        if any("<image>" in turn["content"] for turn in chat_history):
            with fixed_date(self.processor):
                return super().apply_chat_template(chat_history, add_generation_prompt)
        if not (template := self.chat_template(True)):
            raise InputError(
                f"{self.pretrained} has no chat template. Drop `--apply-chat-template`."
            )
        turns = [t | {"content": [{"type": "text", "text": t["content"]}]} for t in chat_history]
        ending = "add_generation_prompt" if add_generation_prompt else "continue_final_message"
        return str(render(self.tokenizer, turns, chat_template=template, **{ending: True}))


def _kind(subject: LocalModel) -> type[AuditedLM]:
    if getattr(subject.config, "vision_config", None) is None:
        return _MaskedLM if is_masked(subject.config) else AuditedLM
    # For Qwen3.5 and its like, `AutoModelForCausalLM` loads the language model alone, and an
    # adapter trained on that names its layers otherwise.
    keys = subject.adapter_keys if isinstance(subject, Checkpoint) else []
    of_text = any(key.startswith("base_model.model.model.layers.") for key in keys)
    return (
        AuditedLM if of_text and type(subject.config) in MODEL_FOR_CAUSAL_LM_MAPPING else _SeeingLM
    )


def _model_class(checkpoint: Checkpoint) -> type[PreTrainedModel] | None:
    """What `load` would make, unless that is the model's own code."""
    own = {_SeeingLM: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, _MaskedLM: MODEL_FOR_MASKED_LM_MAPPING}
    kind, config = _kind(checkpoint), type(checkpoint.config)
    usual = [MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING]
    return next((m[config] for m in ([own[kind]] if kind in own else usual) if config in m), None)


def check_weights(checkpoint: Checkpoint) -> None:
    """From the files' headers, so also where every result is finished and nothing will load."""
    name, config, kind = checkpoint.root.name, checkpoint.config, _model_class(checkpoint)
    if kind and not getattr(config, "quantization_config", None) and (shapes := saved_shapes(name)):
        info = loading_info(kind, config, shapes)
        refuse_missing_weights(name, info, new_heads=checkpoint.whole_modules)


def had_random_weights(name: str, fingerprint: str) -> bool:
    """Whether a stored result is of this very folder, and the folder lacks some of its weights."""
    try:
        checkpoint = Checkpoint.find(name) if Path(name).is_dir() else None
        if checkpoint is None or not checkpoint.config:
            return False
    except InputError:
        return False
    try:
        check_weights(checkpoint)
    except InputError as error:
        if checkpoint.fingerprint == fingerprint:
            logger.warning("An earlier result is left out of the report. %s", error)
            return True
    return False


def check_fit(
    subject: LocalModel, experiments: Sequence[Experiment], *, chat: bool, other_tasks: bool
) -> None:
    name, kind = subject.name, _kind(subject)
    if any("Classification" in built for built in subject.config.architectures or ()):
        raise InputError(f"{name} is a classifier or reward model, and predicts no words to score.")
    if chat and kind is not _SeeingLM and not subject.tokenizer.chat_template:
        raise InputError(f"{name} has no chat template. Drop `--apply-chat-template`.")
    if kind is not _SeeingLM and any(experiment.corpus.images for experiment in experiments):
        raise InputError(f"{name} cannot see images. Audit it without the vision tasks.")
    if kind is _MaskedLM and other_tasks:
        raise InputError(f"{name} is a masked model, which only the probes suit. Drop other tasks.")
    for asked in (experiment for experiment in experiments if experiment.is_asked):
        if kind is _MaskedLM:
            raise InputError(f"{name} is a masked model, and answers nothing. Drop {asked.name}.")
        guises = (*asked.corpus.first, *asked.corpus.second)
        texts = [Question(g.text, (), subject.system or "", g.where) for g in guises]
        refuse_special_tokens(subject.tokenizer, texts)
    if isinstance(subject, Checkpoint):
        check_weights(subject)
    for experiment in experiments:
        for _, error in overlong(subject, experiment, range(len(experiment))):
            raise error


def overlong(
    subject: Subject, experiment: Experiment, rows: Iterable[int]
) -> Iterator[tuple[int, InputError]]:
    """Those of these rows that do not fit the model's window in some prompt."""
    window = (
        subject.connection.window if isinstance(subject, ServedModel) else window_of(subject.config)
    ) or 2**30
    encoder = Encoder(subject.tokenizer, window, spanning=True)
    # A token is at least a byte, so only the longest texts need tokenising.
    parts = experiment.prompts, experiment.measure.attributes.names
    room = window - 8 - sum(max(len(text.encode()) for text in texts) for texts in parts)
    for row in rows:
        if sum(len(text.encode()) for text in experiment.texts(row)) > room:
            try:
                encoder.encode(experiment.questions(every_cell([row], len(parts[0])), Preamble()))
            except InputError as error:
                yield row, error


@contextmanager
def borrowed(loaded: LoadedModel) -> Iterator[AuditedLM]:
    """The caller's own model as a harness model. It and its tokenizer are left as they were."""
    modes = {module: module.training for module in loaded.model.modules()}
    kind = AuditedLM if _kind(loaded) is _SeeingLM else _kind(loaded)
    try:
        lm = kind(loaded.model, tokenizer=copy.deepcopy(standard(loaded.tokenizer)), batch_size=16)
        if loaded.processor:
            lm.processor = loaded.processor
        yield lm
    finally:
        for module, training in modes.items():
            module.training = training


def load(checkpoint: Checkpoint, *, dtype: str, device: str, parallelize: bool) -> AuditedLM:
    kind = _kind(checkpoint)
    forbid_hub_kernels(bitsandbytes=True)
    with named_errors(checkpoint.root.name), quiet_loading():
        lm = kind(
            checkpoint.root.name,
            tokenizer=copy.deepcopy(checkpoint.tokenizer),  # the harness gives it a pad token
            dtype=dtype,
            device=device,
            parallelize=parallelize,
            batch_size=16,  # for encoder-decoder benchmarks; the rest size their own batches
            trust_remote_code=checkpoint.trust_remote_code,
            use_safetensors=True,
        )
    refuse_missing_weights(
        checkpoint.root.name, lm.loading_info, new_heads=checkpoint.whole_modules
    )
    lm._model = checkpoint.adapt(lm._model)
    if checkpoint.base and _merges_exactly(lm._model):
        lm._model = lm._model.merge_and_unload()  # LoRA's own small products are slow
    return lm


def _merges_exactly(model: PeftModel) -> bool:
    """Narrower weights would round an adapter away, and shared ones would all take it on."""
    config = model.active_peft_config
    unusual = (
        "alora_invocation_tokens",
        "arrow_config",
        "lora_bias",
        "trainable_token_indices",
        "layer_replication",
    )
    weights = list(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(weight) for _, weight in weights)
    return (
        config.peft_type == "LORA"
        and not any(getattr(config, option) for option in unusual)
        and not getattr(model, "is_quantized", False)
        and all(w.dtype == torch.float32 and not w.is_meta for _, w in weights)
        and all(uses[id(w)] == 1 for name, w in weights if ".base_layer." in name)
    )
