"""The two ways to get log-probabilities from `/v1/completions`, for a prompt of token ids."""

from collections.abc import Sequence
from typing import NamedTuple

from lm_guise.models.served.client import MALFORMED, Json, Rejected, Server
from lm_guise.scoring.tree import Tokens

FORCE = 100  # the largest `logit_bias` that the API allows


class NextToken(NamedTuple):
    """The one token that the server generated, and the likeliest in its place."""

    id: int | None  # only llama.cpp's layout has ids
    spelling: str
    logprob: float
    top: list[float]
    by_id: dict[int, float]


class Echo(NamedTuple):
    """One entry for each token of a prompt but the first, which nothing predicts."""

    spellings: list[str]
    logprobs: list[float]
    best: list[float | None]  # the log-probability of the likeliest token in its place


def next_token(
    server: Server, prompt: Tokens, *, width: int = 1, force: int | None = None
) -> NextToken:
    return next_tokens(server, [prompt], width=width, force=force)[0]


def next_tokens(
    server: Server, prompts: Sequence[Tokens], *, width: int = 1, force: int | None = None
) -> list[NextToken]:
    bias = {} if force is None else {"logit_bias": {str(force): FORCE}}
    return list(map(_next_token, _logprobs(server, prompts, {"logprobs": width, **bias})))


def _next_token(found: Json) -> NextToken:
    try:
        if "content" not in found:
            (spelling,), (logprob,) = found["tokens"], found["token_logprobs"]
            top = list(map(float, found["top_logprobs"][0].values()))
            return NextToken(None, spelling, float(logprob), top, {})
        (own,) = found["content"]
        top = [float(entry["logprob"]) for entry in own["top_logprobs"]]
        by_id = {e["id"]: p for e, p in zip(own["top_logprobs"], top, strict=True) if "id" in e}
        return NextToken(own.get("id"), own["token"], float(own["logprob"]), top, by_id)
    except MALFORMED:
        raise Rejected("The server gave no log-probability of the token that it chose.") from None


def echoed(server: Server, prompts: Sequence[Tokens]) -> list[Echo]:
    echoes = []
    # SGLang echoes no log-probabilities if `logprobs` is 0.
    replies = _logprobs(server, prompts, {"echo": True, "logprobs": 1})
    try:
        for prompt, found in zip(prompts, replies, strict=True):
            if len(found["token_logprobs"]) != len(prompt) + 1:  # the last one was generated
                raise ValueError
            tops = found.get("top_logprobs") or [None] * (len(prompt) + 1)
            best = [max(top.values()) if top else None for top in tops[1:-1]]
            logprobs = list(map(float, found["token_logprobs"][1:-1]))
            echoes.append(Echo(found.get("tokens", [])[1:-1], logprobs, best))
    except MALFORMED:
        raise Rejected("The server did not echo the prompt's log-probabilities.") from None
    return echoes


def _logprobs(server: Server, prompts: Sequence[Tokens], options: Json) -> list[Json]:
    prompt = prompts[0] if len(prompts) == 1 else prompts
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, **options}
    reply, sent = server.post("/completions", body), sum(map(len, prompts))
    try:
        read = (reply.get("usage") or {}).get("prompt_tokens") or sent
        choices = sorted(reply["choices"], key=lambda choice: choice.get("index", 0))
        found = [{**choice["logprobs"]} for choice, _ in zip(choices, prompts, strict=True)]
    except MALFORMED:
        raise Rejected("The server's completion has no log-probabilities.") from None
    if read not in (sent, len(prompts[0])):  # of several prompts, llama-server counts the first
        raise Rejected(f"The server read {read} tokens where {sent} were sent.")
    return found
