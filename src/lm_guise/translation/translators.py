"""Who translates: an OpenAI-compatible endpoint, or a transformers model on this machine."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

from lm_guise.core.errors import InputError
from lm_guise.models.served.address import KEY_VARIABLE
from lm_guise.models.served.client import openai_client, redacted
from lm_guise.translation.protocol import Messages, Reply

TRUNCATED = "truncated at the token limit"


class Translator(Protocol):
    threads: int
    batch_size: int

    def __call__(self, requests: Sequence[Messages]) -> list[Reply]: ...


class Endpoint:
    batch_size = 1

    def __init__(self, model: str, url: str, concurrency: int, max_tokens: int | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(
                "`--base-url` starts with http:// or https://, and mostly ends in /v1."
            )
        self.key, self.threads = os.environ.get(KEY_VARIABLE, ""), concurrency
        self.model, self.max_tokens, self.limit_name = model, max_tokens, "max_tokens"
        self.client = openai_client(url, self.key)

    def __call__(self, requests: Sequence[Messages]) -> list[Reply]:
        return list(map(self._ask, requests))

    def _complete(self, request: Any) -> Any:
        """Reasoning models refuse `max_tokens`, and some servers ignore its newer name."""
        import openai

        limit: dict[str, Any] = {self.limit_name: self.max_tokens} if self.max_tokens else {}
        try:
            return self.client.chat.completions.create(messages=request, model=self.model, **limit)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if "max_tokens" not in limit or "max_completion_tokens" not in error.response.text:
                raise
        self.limit_name = "max_completion_tokens"
        return self._complete(request)

    def _ask(self, request: Any) -> Reply:
        import openai

        try:
            choice = self._complete(request).choices[0]
            if choice.message.refusal or choice.finish_reason == "content_filter":
                return Reply(fault="refused")
            cut = choice.finish_reason == "length"
            return Reply(choice.message.content or "", TRUNCATED if cut else None)
        except (openai.RateLimitError, openai.InternalServerError) as error:
            return Reply(fault=f"the server kept answering {error.status_code}", retryable=True)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            told = redacted(error, self.key)
            return Reply(fault=f"the server rejected it: {told}", retryable=True)
        except (ValueError, LookupError, TypeError, AttributeError):
            return Reply(fault="the server's answer was not a chat completion", retryable=True)
        except openai.APIError as error:
            raise InputError(
                f"The endpoint failed: {redacted(error, self.key)} Check `--base-url`, "
                f"`--model` and {KEY_VARIABLE}, then run the same command to go on."
            ) from None


class LocalModel:
    threads = 1

    def __init__(self, name: str, concurrency: int, max_tokens: int | None) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        from lm_guise.models.chat import Chat
        from lm_guise.models.checkpoints import Checkpoint
        from lm_guise.models.weights import refuse_missing_weights
        from lm_guise.scoring.encoding import window_of

        checkpoint = Checkpoint.find(name)
        if not checkpoint.tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Name a chat model, or `--base-url`.")
        on_gpu = torch.cuda.is_available()
        options = {"device_map": "auto", "dtype": "auto"} if on_gpu else {"dtype": "float32"}
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.root.name,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
        refuse_missing_weights(checkpoint.root.name, report, new_heads=checkpoint.whole_modules)
        self.model, self.chat = checkpoint.adapt(model), Chat(checkpoint.tokenizer)
        self.batch_size, self.max_tokens = concurrency, max_tokens
        self.window = window_of(checkpoint.config) or 2**20
        self.chat.tokenizer.pad_token = (
            self.chat.tokenizer.pad_token or self.chat.tokenizer.eos_token
        )
        torch.manual_seed(0)

    def __call__(self, requests: Sequence[Messages]) -> list[Reply]:
        from lm_guise.data.dialogues import Turn

        tokenizer = self.chat.tokenizer
        rows = self.chat.tokens([tuple(Turn(**m) for m in r) for r in requests], asking=True)
        sizes = [len(tokenizer.encode(request[-1]["content"])) for request in requests]
        fits = [i for i, row in enumerate(rows) if len(row) + sizes[i] <= self.window]
        replies = [Reply(fault="too long for the model's window")] * len(rows)
        if not fits:
            return replies
        inputs = {"input_ids": [list(rows[i]) for i in fits]}
        batch = tokenizer.pad(inputs, padding_side="left", return_tensors="pt").to(
            self.model.device
        )
        start, own = batch["input_ids"].shape[1], self.model.generation_config.eos_token_id
        ends = {tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None}
        room = min(self.max_tokens or 2 * max(sizes[i] for i in fits) + 32, self.window - start)
        sampling = {"do_sample": True, "temperature": 0.3, "eos_token_id": list(ends)}
        output = self.model.generate(
            **batch, max_new_tokens=room, pad_token_id=tokenizer.pad_token_id, **sampling
        )
        for index, tokens in zip(fits, output[:, start:].tolist(), strict=True):
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            replies[index] = Reply(text, None if ends & {*tokens} else TRUNCATED)
        return replies
