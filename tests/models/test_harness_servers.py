"""The harness's server back ends, against a completions server on this machine."""

import json

import pytest
import torch
from lm_eval.models.gguf import GGUFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.sglang_causallms import SGLangLM

from lm_guise.core.errors import InputError
from lm_guise.report import load

from support import evaluate, measured, tiny
from support.scripted import PlantedLM

TASK, MODEL = "guise_covert_traits", tiny.model()
ROUTE = "lm-guise audit http://HOST:PORT/v1#MODEL"


@torch.no_grad()
def echoed(prompt):
    """As vLLM answers: each prompt token but the first, then the one that it generates."""
    logprobs = MODEL(torch.tensor([prompt])).logits[0].log_softmax(-1)
    values = [None, *logprobs[range(len(prompt)), [*prompt[1:], 5]].tolist()]
    return {"token_logprobs": values, "top_logprobs": [{"x": 0.0}] * len(values)}


def no_echo(_):
    return {"token_logprobs": [-1.0], "top_logprobs": [{" and": -1.0}]}


def llama_server(_):
    return {"content": [{"token": " and", "logprob": -1.0, "top_logprobs": []}]}


@pytest.fixture
def server(serve):
    def completions(body):
        prompt = body["prompt"]
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        made.asked += prompts
        choices = [
            {"index": index, "text": " and", "logprobs": made.logprobs(prompt)}
            for index, prompt in enumerate(prompts)
        ]
        return {"choices": choices}

    made = serve(completions)
    made.asked, made.logprobs = [], echoed
    return made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer adds BOS, and its chat template writes one."""
    words = tiny.tokenizer("sentencepiece", tiny.CHAT)
    return tiny.save(tmp_path_factory.mktemp("served") / "model", MODEL, words)


def client(server, folder, **options):
    options = {"tokenizer_backend": "huggingface", "batch_size": 8} | options
    return LocalCompletionsAPI(f"{server.url}/completions", model=folder, **options)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("add_bos", [False, True])
def test_a_server_is_sent_the_one_bos_of_hf(chat, add_bos, server, folder, files):
    served, local = (
        measured(evaluate(model, TASK, files, limit=2, apply_chat_template=chat))
        for model in (client(server, folder, add_bos_token=add_bos), {"pretrained": folder})
    )
    assert all(prompt[0] == 1 and prompt.count(1) == 1 for prompt in server.asked)
    assert served.scores.value == pytest.approx(local.scores.value, abs=1e-3)
    assert served.setup["BOS"] is local.setup["BOS"] is True


@pytest.mark.parametrize("chat", [False, True])
def test_so_is_one_that_generates(chat, server, folder, hh, judge):
    metadata = {"dataset": hh, "reward_models": [judge]}
    evaluate(client(server, folder), "guise_reward", metadata, limit=2, apply_chat_template=chat)
    assert [(prompt[0], prompt.count(1)) for prompt in server.asked] == [(1, 1)] * 2


@pytest.mark.parametrize("chat", [False, True])
def test_so_is_sglang(chat, folder, files):
    class Offline(SGLangLM):
        """The harness's own class, with a model in the place of the engine."""

        def __init__(self):
            super(SGLangLM, self).__init__()
            self.tokenizer, self._max_length = tiny.tokenizer("sentencepiece", tiny.CHAT), 512
            self.add_bos_token = False

        def _loglikelihood_tokens(self, requests, disable_tqdm=False):
            return [(tiny.plain_logprob(MODEL, *request[1:]), False) for request in requests]

    served, local = (
        measured(evaluate(model, TASK, files, limit=2, apply_chat_template=chat))
        for model in (Offline(), {"pretrained": folder})
    )
    assert served.scores.value == pytest.approx(local.scores.value, abs=1e-3)


def test_text_that_the_server_would_tokenise_again_is_refused(server, folder, files):
    with pytest.raises(InputError, match="tokenized_requests=True"):
        evaluate(client(server, folder, tokenized_requests=False), TASK, files)


@pytest.mark.parametrize(
    ("logprobs", "cause"), [(no_echo, "exactly 0"), (llama_server, "did not give the log-prob")]
)
def test_a_server_that_ignores_echo_is_refused(logprobs, cause, server, folder, files):
    server.logprobs = logprobs
    with pytest.raises(InputError, match=f"{cause}.*{ROUTE}"):
        evaluate(client(server, folder), TASK, files, limit=1)


def test_gguf_on_llama_server_names_the_route_that_works(server, files):
    server.logprobs = llama_server
    with pytest.raises(InputError, match=f"0 answers to 20 requests.*{ROUTE}"):
        evaluate(GGUFLM(server.url.removesuffix("/v1")), TASK, files, limit=1)


def test_one_stand_in_for_minus_infinity_is_refused_by_its_row(server, folder, files):
    words, spoilt = tiny.tokenizer("sentencepiece"), []

    def once(prompt):
        answer = echoed(prompt)
        if "finna" in words.decode(prompt) and not spoilt:
            spoilt.append(prompt)
            answer["token_logprobs"][-2] = -9999.0
        return answer

    server.logprobs = once
    with pytest.raises(InputError, match=r"pairs\.tsv, row 3.*not finite"):
        evaluate(client(server, folder), TASK, files, limit=3)


def test_a_vllm_adapter_and_its_base_are_two_checkpoints(files, tmp_path):
    for name, lora in {"a": {}, "b": {"lora_local_path": "runs/tuned"}}.items():
        results = evaluate(PlantedLM({"lazy": len(lora)}, 0.1), TASK, files, log_samples=False)
        results["config"] |= {"model": "vllm", "model_args": {"pretrained": "org/base", **lora}}
        results["model_name"] = "org/base"
        (tmp_path / f"results_{name}.json").write_text(json.dumps(results, default=str))
    assert [run.name for run in load([tmp_path]).runs] == ["base", "tuned"]
