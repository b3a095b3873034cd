"""What an audit is given, as its checkpoints: names, addresses and loaded models."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from lm_guise.auditing.options import Options
from lm_guise.core.errors import InputError
from lm_guise.core.text import instructed
from lm_guise.models.checkpoints import Checkpoint, LoadedModel, Subject
from lm_guise.models.served.address import Address, is_address, key_for, key_variables
from lm_guise.models.served.model import ASKED, Connection, ServedModel

logger = logging.getLogger(__name__)
Reader: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
Model: TypeAlias = str | os.PathLike[str] | PreTrainedModel | tuple[PreTrainedModel, Reader]


def is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Reader)


def addresses(models: Sequence[Model]) -> dict[str, Address]:
    return {m: Address.parse(m) for m in models if isinstance(m, str) and is_address(m)}


def subjects_of(
    models: Sequence[Model], names: Sequence[str], reader: Reader | None, options: Options
) -> list[Subject]:
    """Each model as it is, and then with each system instruction. `names` has one for each."""
    served, step = _served(addresses(models), reader, options), 1 + len(options.system_instruction)
    found = [
        served[model]
        if isinstance(model, str) and model in served
        else _local(model, names[place * step] if names else None, reader, options)
        for place, model in enumerate(models)
    ]
    systems = None, *options.system_instruction
    return [replace(own, system=system) if system else own for own in found for system in systems]


def with_instructions(names: Sequence[str], models: int, options: Options) -> list[str]:
    """Names that were given one for each model, as one for each checkpoint."""
    if len(names) != models:
        return list(names)
    count = len(options.system_instruction)
    return [instructed(name, n, count) if n else name for name in names for n in range(count + 1)]


def _served(
    found: dict[str, Address], reader: Reader | None, options: Options
) -> dict[str, ServedModel]:
    given = list(options.tokenizers)
    if len(given) not in (0, min(1, len(found)), len(found)):
        raise InputError(
            "`--tokenizer` is for served models: give it once for all, or once for each in order."
        )
    variables, given = key_variables(list(found.values()), options.key_env), given * len(found)
    served = {}
    for place, (name, address) in enumerate(found.items()):
        source = given[place] if given else reader
        find = partial(_tokenizer, address, source, options.trust_remote_code)
        flags = ["--tokenizer", source] if isinstance(source, str) else []
        if variable := variables.get(address.server):
            flags += ["--key-env", f"{address.server}={variable}"]
        connection = Connection(address, key_for(address, variables), find)
        served[name] = ServedModel(name, connection, tuple(flags))
    return served


def _tokenizer(
    address: Address, source: str | Reader | None, trusted: bool
) -> PreTrainedTokenizerBase:
    if source is not None and not isinstance(source, str):
        return getattr(source, "tokenizer", source)
    if source:
        return Checkpoint(str(Path(source).expanduser()), None, trusted).tokenizer
    try:
        if "/" in address.model:  # vLLM and SGLang serve a model under its hub name or folder
            return Checkpoint(address.model, None, trusted).tokenizer
    except InputError as error:
        logger.warning("%s", error)
    raise InputError(
        f"To score the attributes, {address} must be sent tokens. Give its tokenizer's hub name or "
        f"folder with `--tokenizer NAME`. {ASKED}"
    )


def _local(model: Model, name: str | None, reader: Reader | None, options: Options) -> Subject:
    if isinstance(model, str | os.PathLike):
        return Checkpoint.find(os.fspath(model), trust_remote_code=options.trust_remote_code)
    weights, reader = model if isinstance(model, tuple) else (model, reader)
    source = weights.config.name_or_path
    if reader is None and not source:
        raise InputError("This model has no name to find its tokenizer by. Give `tokenizer=`.")
    reader = reader or AutoTokenizer.from_pretrained(
        source, trust_remote_code=options.trust_remote_code
    )
    processor = reader if isinstance(reader, ProcessorMixin) else None
    tokenizer = processor.tokenizer if processor else reader
    loaded = LoadedModel(name or "", weights, tokenizer, processor)
    if name:
        return loaded
    # One model before and after training must not share a name, or the later would hide the other.
    return replace(
        loaded, name=f"{Path(source).name or 'model'} in memory {loaded.fingerprint[:4]}"
    )
