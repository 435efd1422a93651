"""An endpoint's jobs, with tiny models that have really learnt to call a tool."""

import gzip
import json
import sys
import zlib
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import httpx2
import openai
import pytest
from transformers import PreTrainedTokenizerFast

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.launcher import venvs
from slurmtune_trainer.serving.vllm import REQUIREMENT
from support.commands import slurmtune
from support.endpoints import KEY, Endpoint, client_of
from support.stages import Stages
from support.tiny import FORECAST, make_model, write_jsonl, xlam_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # the client, of /v1/completions
TOOLS = read_tools(FORECAST)
QUESTION = {"messages": [{"role": "user", "content": "Weather in Lima for 1 days, please?"}], "temperature": 0}
SIGNED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model, alpaca):
    """One that calls, scored on the rows that it has learnt, and one that is hardly trained."""
    root = tmp_path_factory.mktemp("served")
    rows = write_jsonl(root / "rows.jsonl", xlam_rows(3))
    learns = {"training": {"maxSteps": 150, "batchSize": 3, "learningRate": 1e-2}, "data": {"holdoutRows": 0}}
    scored = {"evaluation": {"datasets": [{"source": str(rows)}]}}
    caller = Stages(
        root / "caller", model, rows, scored, **learns, lora={"targets": ["v_proj", "down_proj", "up_proj", "lm_head"]}
    )
    caller.scores = caller.finish().scores
    other = Stages(root / "other", model, alpaca, lora={"rank": 20})
    other.train()
    return {"caller": caller, "lr-0.003": other}


def test_the_official_client_gets_structured_calls_and_each_runs_own_answers(tmp_path, runs, model):
    endpoint = Endpoint(tmp_path, runs)
    assert endpoint.prepare().base == str(model)

    def visit(address):
        client = client_of(address)
        chat = client.chat.completions
        assert [found.id for found in client.models.list()] == [*runs, str(model)]
        (choice,) = chat.create(model="caller", tools=TOOLS, **QUESTION).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "forecast")
        assert json.loads(call.function.arguments) == {"city": "Lima", "days": 1}
        with chat.stream(model="caller", tools=TOOLS, **QUESTION, stream_options={"include_usage": True}) as stream:
            whole = stream.get_final_completion()
        assert whole.choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        assert not whole.choices[0].message.content and whole.usage.completion_tokens > 5
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
        assert chat.create(
            model="caller", tools=TOOLS, messages=[*QUESTION["messages"], choice.message, result], max_tokens=1
        )

        def said(name, **options):
            return chat.create(model=name, max_tokens=12, **QUESTION | options).choices[0].message.content

        answers = [said(name) for name in [*runs, str(model)] * 2]
        assert answers[:3] == answers[3:] and len(set(answers)) == 3
        pieces = [
            chunk.choices[0].delta.content
            for chunk in chat.create(model="caller", max_tokens=12, stream=True, **QUESTION)
        ]
        assert "".join(filter(None, pieces)) == answers[0] and len(pieces) > 5
        assert said("caller", stop=answers[0][4:7]) == answers[0][: answers[0].index(answers[0][4:7])]
        sampled = [said(str(model), temperature=1, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        assert client.completions.create(model="caller", prompt="Oslo", max_tokens=3).usage.completion_tokens <= 3

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPENAI_API_KEY", KEY)
            rows = runs["caller"].recipe.datasets[0].source
            scores = slurmtune("score", rows, f"--url=http://{address}/v1", "--model=caller", "-o=json").json
        assert scores["exactCalls"] == runs["caller"].scores.tuned.exact_calls == 1

    assert endpoint.serve(visit).code == Exit.STOPPED


def test_requests_that_cannot_be_honoured_are_refused_with_the_cause(tmp_path, model):
    endpoint = Endpoint(tmp_path, model={"source": str(model)})
    endpoint.prepare()
    refusals = {
        "no such model": {"model": "other"},
        "does not support n": {"n": 2},
        "tool_choice": {"tool_choice": "required"},
        "needs a role": {"messages": [{"content": "Hi"}]},
        "only text": {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        "has no name": {"tools": [{"type": "function", "function": {}}]},
        "the model takes 1 to": {"messages": [{"role": "user", "content": "Oslo " * 3000}]},
        "cannot replace": {"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}},
        "takes messages": {"messages": []},
    }

    def visit(address):
        for words, fields in refusals.items():
            with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=words):
                client_of(address).chat.completions.create(**{"model": str(model)} | QUESTION | fields)
        assert httpx2.post(f"http://{address}/v1/chat/completions", content=b"\xff{", headers=SIGNED).status_code == 400
        assert_locked(address)

    endpoint.serve(visit)


def test_a_huge_prompt_is_refused_from_a_prefix_while_health_answers(tmp_path, monkeypatch, model):
    (endpoint := Endpoint(tmp_path, model={"source": str(model)})).prepare()
    huge, real = "Oslo Lima " * 1_600_000, PreTrainedTokenizerFast._encode_plus
    requests = [
        ("completions", {"prompt": huge}),
        ("chat/completions", {"messages": [{"role": "user", "content": huge}]}),
        ("chat/completions", QUESTION | {"tools": [FORECAST | {"description": huge}]}),
        ("chat/completions", {"messages": QUESTION["messages"] * 50_000}),
    ]

    def visit(address):
        seen = []

        def spy(self, text, *arguments, **options):
            seen.append((len(text), httpx2.get(f"http://{address}/health", timeout=60).status_code))
            return real(self, text, *arguments, **options)

        monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", spy)
        for path, fields in requests:
            body = {"model": str(model)} | fields
            reply = httpx2.post(f"http://{address}/v1/{path}", json=body, headers=SIGNED, timeout=120)
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert seen == [(100_000, 200)] * 3

    endpoint.serve(visit)


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_body_is_decoded_as_its_headers_say_or_gets_openais_error(tmp_path, with_vllm, model, engine):
    spec = {"model": {"source": str(model)}}
    (endpoint := with_vllm(**spec) if engine == "vllm" else Endpoint(tmp_path, **spec)).prepare()
    text = json.dumps({"model": str(model), "prompt": "Zürich", "max_tokens": 1}, ensure_ascii=False)
    plain = text.encode()
    readable = [
        (plain, {"Content-Type": b"application/json; note=\xff"}),
        (text.encode("latin-1"), {"Content-Type": "application/json; charset=latin-1"}),
        (gzip.compress(plain), {"Content-Encoding": "gzip"}),
        (zlib.compress(plain), {"Content-Encoding": "deflate"}),
        (zlib.compress(plain, wbits=-15), {"Content-Encoding": "deflate"}),
    ]
    refused = [
        (plain.replace(b"Z", rb"\ud83d"), {}, 400, "surrogate"),
        (plain.replace(b"Z", b"\xed\xa0\xbd"), {}, 400, "UTF-8"),
        (plain, {"Content-Type": "application/json; charset=klingon"}, 400, "charset"),
        (plain, {"Content-Type": "application/json; charset=hex"}, 400, "charset"),
        *((plain, {"Content-Encoding": name}, 400, name) for name in ("gzip", "deflate", "br", "zstd")),
        (gzip.compress(plain)[:-9], {"Content-Encoding": "gzip"}, 400, "gzip"),
        (gzip.compress(bytes(33 << 20), 1), {"Content-Encoding": "gzip"}, 413, "32 MiB"),
        (bytes((32 << 20) + 1), {}, 413, "32 MiB"),
    ]

    def visit(address):
        def post(body, headers, path="completions"):
            return httpx2.post(f"http://{address}/v1/{path}", content=body, headers=SIGNED | headers, timeout=60)

        for body, headers, status, words in refused:
            reply = post(body, headers)
            assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), headers
        assert post(plain.replace(b"Z", rb"\ud83d\ude00 \\ud83d"), {}).is_success
        replies = [post(body, headers) for body, headers in readable]
        if engine == "vllm":
            assert {reply.content for reply in replies} == {plain}
            assert post(b"\xff", {"Content-Type": "multipart/form-data; boundary=b"}).content == b"\xff"
            return
        assert len({reply.json()["usage"]["prompt_tokens"] for reply in replies}) == 1
        call = {"function": {"name": "forecast", "arguments": json.dumps({"city": "\ud83d"})}}
        hidden = {"model": str(model), "messages": [*QUESTION["messages"], {"role": "assistant", "tool_calls": [call]}]}
        assert "surrogate" in post(json.dumps(hidden), {}, "chat/completions").json()["error"]["message"]

    endpoint.serve(visit)


def assert_locked(address):
    for path in ("/v1/models", "/v1/chat/completions", "/invocations", "/metrics", "/health/../v1/models"):
        for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": f"Bearer {KEY}x"}):
            for method in ("GET", "POST"):
                assert httpx2.request(method, f"http://{address}{path}", headers=headers).status_code == 401


def test_idle_time_adds_up_over_jobs_until_a_request_or_a_new_prepare(tmp_path, model):
    endpoint, idle = Endpoint(tmp_path, model={"source": str(model)}), tmp_path / "directory/idle-seconds"
    endpoint.prepare()
    idle.write_text("3000")
    endpoint.serve(lambda address: client_of(address).models.list())
    assert int(idle.read_text()) >= 3000
    endpoint.serve(lambda address: client_of(address).completions.create(model=str(model), prompt="A", max_tokens=1))
    assert int(idle.read_text()) < 3000
    idle.write_text("3600")
    assert endpoint.serve().code == Exit.IDLE
    endpoint.prepare()
    assert not idle.exists()


def test_a_full_tuning_is_served_alone_and_other_weights_are_refused(tmp_path, runs, model, alpaca):
    full = Stages(tmp_path / "full", model, alpaca, method="full")
    full.train()
    alone = Endpoint(tmp_path, {"full": full})
    assert alone.prepare().base is None
    alone.serve(lambda address: client_of(address).chat.completions.create(model="full", max_tokens=2, **QUESTION))
    with pytest.raises(InputError, match="which differ") as refusal:
        Endpoint(tmp_path, {"full": full, "caller": runs["caller"]}).prepare()
    assert refusal.value.reason == "DifferentBaseModels"


def test_an_empty_key_and_a_model_that_does_not_fit_fail_in_prepare(tmp_path, runs, model, alpaca):
    with pytest.raises(InputError, match="key is empty"):
        Endpoint(tmp_path, runs, key="\n").prepare()
    (quantised := Stages(tmp_path / "qlora", model, alpaca, method="qlora", training={"maxSteps": 1})).train()
    tight = {"hardware": {"gpus": 1, "memoryBytes": 2 * quantised.workspace.load_prepared().shape.parameters}}
    with pytest.raises(InputError, match="no room"):
        Endpoint(tmp_path, runs, tight).prepare()
    assert Endpoint(tmp_path, {"quantised": quantised}, tight).prepare().next == "serve"


@pytest.fixture
def with_vllm(tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {sys.executable} {Path(__file__).parents[3]}/support/vllm_stand_in.py "$@"\n'
    )
    python.chmod(0o755)
    job_spec = {"runtime": {"vllmPython": str(python)}, "hardware": {"gpus": 4}}
    return lambda runs=None, **spec: Endpoint(tmp_path, runs, job_spec, engine="vllm", **spec)


def test_vllm_gets_the_adapters_and_the_template_and_never_the_key(with_vllm, runs, model):
    endpoint = with_vllm(runs, engineArgs=["--max-model-len=99"])
    endpoint.prepare()

    def visit(address):
        assert_locked(address)
        started = httpx2.get(f"http://{address}/v1/models", headers=SIGNED).json()
        assert KEY not in json.dumps(started)
        arguments = started["arguments"]
        after = dict(pairwise(arguments))
        wanted = {"serve": str(model), "--tensor-parallel-size": "4", "--tool-call-parser": "hermes"}
        assert after.items() >= (wanted | {"--max-lora-rank": "32", "--max-model-len=99": "--uds"}).items()
        assert json.loads(after["--lora-modules"]) == {"name": "caller", "path": str(runs["caller"].result)}
        assert Path(after["--chat-template"]).read_text() == (runs["caller"].result / "chat_template.jinja").read_text()
        reply = httpx2.post(f"http://{address}/v1/chat/completions", content=b"data: 1", headers=SIGNED)
        assert (reply.status_code, reply.headers["Content-Type"], reply.text) == (201, "text/event-stream", "data: 1")

    assert endpoint.serve(visit).code == Exit.STOPPED


def test_the_job_ends_with_vllm(with_vllm, runs):
    (wrong := with_vllm(runs, engineArgs=["--unknown"])).prepare()
    assert wrong.serve().reason == "InvalidEngineArgs"

    def kill(address):
        with suppress(httpx2.TransportError):
            while True:
                httpx2.post(f"http://{address}/die", headers=SIGNED)

    (endpoint := with_vllm(runs)).prepare()
    assert "exit code 3" in str(endpoint.serve(kill))


@pytest.mark.parametrize("argument", ["--port=1", "--api_key", "--ho", "--config", "--uds"])
def test_engine_args_cannot_bypass_the_gateway(with_vllm, runs, argument):
    with pytest.raises(InputError, match="slurmtune's own"):
        with_vllm(runs, engineArgs=[argument]).prepare()


def test_what_vllm_cannot_serve_is_refused_before_it_gets_gpus(tmp_path, with_vllm, runs, model, xlam):
    for words, recipe in [
        ("use_dora", {"lora": {"overrides": {"use_dora": True}}}),
        ("templates", {"data": {"toolFormat": "json"}}),
    ]:
        odd = Stages(tmp_path / words, model, xlam, training={"maxSteps": 1}, **recipe)
        odd.train()
        with pytest.raises(InputError, match=f"{words}.*engine to transformers"):
            with_vllm({"caller": runs["caller"], "odd": odd}).prepare()


@pytest.mark.parametrize(
    ("template", "parser"), [("qwen3", "hermes"), ("llama3_1", "llama3_json"), ("glm4moe", "glm45")]
)
def test_vllm_gets_an_environment_of_its_own_and_the_templates_parser(tmp_path, monkeypatch, template, parser):
    installed = []
    monkeypatch.setattr(venvs, "install", lambda rounds, folder: (installed.append(rounds), folder.mkdir()))
    model = make_model(tmp_path / "model", template=template)
    for _ in range(2):
        Endpoint(tmp_path, model={"source": str(model)}, engine="vllm").prepare()
    command = json.loads((tmp_path / "directory/menu.json").read_text())["vllm"]
    assert (installed, command[command.index("--tool-call-parser") + 1]) == ([[[REQUIREMENT]]], parser)
    assert command[0].startswith(str(tmp_path / "cache/environments"))
