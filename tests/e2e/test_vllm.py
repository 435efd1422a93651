"""A real vLLM behind an endpoint. It runs only where a variable names one, and needs the Hub."""

import json
import os
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from slurmtune_trainer.core.records import Prepared, load
from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.data.store import TokenizedData
from support.bench import Run
from support.endpoints import KEY, client_of
from support.objects import endpoint_manifest
from support.tiny import FORECAST, write_jsonl, xlam_rows

PYTHON, ARGUMENTS = os.getenv("SLURMTUNE_TEST_VLLM_PYTHON"), os.getenv("SLURMTUNE_TEST_VLLM_ARGS", "")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.skipif(not PYTHON, reason="SLURMTUNE_TEST_VLLM_PYTHON is not set"), pytest.mark.timeout(3600)]


def test_vllm_gives_the_adapters_tool_call_for_the_prompt_of_training(bench, monkeypatch):
    monkeypatch.setattr("support.bench.PATIENCE_SECONDS", 1500)
    rows = xlam_rows(2)
    trained = bench.apply(
        "caller",
        model={"source": MODEL},
        datasets=[{"source": str(write_jsonl(bench.storage / "two-calls.jsonl", rows))}],
        training={"maxSteps": 24, "batchSize": 1, "learningRate": 1e-3},
        resources={"gpus": 1},
    )
    adapter = Path(trained.succeeds()["adapterPath"])

    bench.secret("endpoint", key=KEY)
    runtime = bench.cluster.profile()["spec"]["runtime"] | {"vllmPython": PYTHON}
    spec = {"profile": bench.profile("vllm", runtime=runtime), "engineArgs": shlex.split(ARGUMENTS)}
    bench.cluster.apply(endpoint_manifest("real", runs=["caller"], **spec))
    status = Run(bench, "real", kind="endpoint").reaches("Serving")
    client = client_of(status["address"])
    assert {model.id for model in client.models.list()} == set(status["models"]) == {"caller", MODEL}

    question = {"messages": [{"role": "user", "content": rows[1]["query"]}], "tools": read_tools(FORECAST)}
    question |= {"temperature": 0, "max_tokens": 48, "extra_body": {"return_token_ids": True}}
    tuned, base = (client.chat.completions.create(model=name, **question) for name in ("caller", MODEL))
    (call,) = tuned.choices[0].message.tool_calls
    wanted = json.loads(rows[1]["answers"])[0]
    assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == wanted
    assert base.choices[0].token_ids != tuned.choices[0].token_ids

    chunks = client.chat.completions.create(model="caller", stream=True, **question)
    parts = [part.function for chunk in chunks for one in chunk.choices for part in one.delta.tool_calls or []]
    assert json.loads("".join(part.arguments or "" for part in parts)) == wanted["arguments"]

    tokens = TokenizedData(Path(load(Prepared, adapter.with_name("recipe.json")).tokens_path))
    decode, served = AutoTokenizer.from_pretrained(adapter).decode, tuned.prompt_token_ids + tuned.choices[0].token_ids
    (row,) = tokens.row(1).sequences
    assert decode(served) == decode(row.tokens[: len(served)])
    assert served == list(row.tokens[: len(served)])
