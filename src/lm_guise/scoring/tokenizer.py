"""Tokenizers that can be scored with."""

from typing import TYPE_CHECKING

from lm_guise.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def standard(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """`tokenizer`, or transformers' own in place of mistral-common's. An empty one is refused.

    Where mistral-common is installed, transformers prefers it for a model with `tekken.json`. It
    lists no added tokens and takes no chat template, and scores must not depend on an install.
    """
    if type(tokenizer).__name__ == "MistralCommonBackend":
        from transformers import AutoTokenizer

        source = tokenizer.name_or_path
        source = source or str(tokenizer.tokenizer.instruct_tokenizer.tokenizer.file_path.parent)
        tokenizer = AutoTokenizer.from_pretrained(source, mistral_format=False)
    # With no files to read, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(no_tokenizer(tokenizer.name_or_path))
    return tokenizer


def no_tokenizer(name: str) -> str:
    return (
        f"{name} has no tokenizer files that load. Save the model's tokenizer beside its weights, "
        "with `tokenizer.save_pretrained(folder)`."
    )
