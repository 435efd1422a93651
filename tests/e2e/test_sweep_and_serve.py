"""A sweep finds the rate that learns, and an endpoint serves that run."""

import json

import openai
import pytest

from localcluster.daemons import wait_until
from localcluster.machine import PROJECT, run
from slurmtune_trainer.data.formats.tools import read_tools
from support.bench import Run
from support.endpoints import KEY, client_of
from support.objects import endpoint_manifest, sweep_manifest
from support.tiny import FORECAST, write_jsonl, xlam_rows

pytestmark = pytest.mark.xdist_group("chart")


def slices_of(bench, name):
    found = bench.kubectl("get", "endpointslices", f"--selector=kubernetes.io/service-name={name}", "--output=json")
    return [f"{one['endpoints'][0]['addresses'][0]}:{one['ports'][0]['port']}" for one in json.loads(found)["items"]]


def test_a_sweep_picks_the_rate_that_learns_and_an_endpoint_serves_it(bench, tmp_path):
    data = [{"source": str(write_jsonl(bench.storage / "calls.jsonl", xlam_rows(3)))}]
    template = {
        "model": {"source": str(bench.storage / "model")},
        "datasets": [{"source": "/nowhere.jsonl"}],
        "data": {"holdoutRows": 0},
        "evaluation": {"datasets": data},
        "lora": {"targets": ["v_proj", "down_proj", "up_proj", "lm_head"]},
        "training": {"maxSteps": 150, "batchSize": 3},
    }
    bench.cluster.apply(sweep_manifest([1e-7, 1e-2], template, "rates", qos={"normal": 0.5, "low": 0.5}))
    bench.cluster.apply(endpoint_manifest("tools", runs=["rates-lr-0.01"], engine="transformers"))
    sweep, endpoint = Run(bench, "rates", kind="sweep"), Run(bench, "tools", kind="endpoint")
    assert sweep.reaches("Failed", "DatasetNotFound")["runs"]["skipped"] == 1
    assert endpoint.reaches("Pending", "WaitingForRun")

    sweep.edit(template={"datasets": data}, budget={"gpuHours": 5})
    status, runs = sweep.succeeds(), [Run(bench, f"rates-lr-{rate}") for rate in ("1e-07", "0.01")]
    assert (status["best"], status["runs"]["succeeded"]) == ("rates-lr-0.01", 2)
    assert status["gpuHours"] == pytest.approx(sum(one.accounted_hours() for one in runs), rel=0.02)
    assert "".join(one.logs() for one in runs).count("The base model's scores are in the cache") == 1
    assert bench.kubectl("get", "fts").split()[-6:-1:4] == ["0", status["display"]["objective"]]
    assert "rates-lr-1e-07" in bench.cli("status", "rates").out
    assert bench.cli("report", "fts/rates", cwd=tmp_path).code == 0
    assert (tmp_path / "rates.html").read_text().count("<circle") >= 2

    endpoint.reaches("Pending", "SecretNotFound")
    bench.secret("endpoint", key=KEY)
    first = endpoint.reaches("Serving")
    assert (first["url"], first["models"][0]) == ("http://tools.default.svc:8000/v1", "rates-lr-0.01")
    assert slices_of(bench, "tools") == [first["address"]]
    question = {"messages": [{"role": "user", "content": xlam_rows()[0]["query"]}], "tools": read_tools(FORECAST)}
    answer = client_of(first["address"]).chat.completions.create(model="rates-lr-0.01", temperature=0, **question)
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo", "days": 0}
    with pytest.raises(openai.AuthenticationError):
        client_of(first["address"], "wrong").models.list()
    assert KEY not in run("ps", "-eww", "-o", "args") + bench.cli("logs", "--all", "fte/tools").out + json.dumps(first)

    bench.slurm("scancel", "--signal=USR1", "--batch", str(endpoint.job["id"]))  # as before a time limit
    second = endpoint.until(lambda now: now["state"] == "Serving" and now["jobs"][-1]["attempt"] == 2)
    assert slices_of(bench, "tools") == [second["address"]]
    assert client_of(second["address"]).models.list().data

    endpoint.edit(idleTimeout="2s")
    assert "slurmtune rerun fte/tools" in endpoint.reaches("Suspended", "Idle")["message"]
    wait_until(lambda: not slices_of(bench, "tools"))
    assert bench.queue() == []
    endpoint.assert_true_hours()
    assert bench.cli("rerun", "tools").code == 0
    endpoint.reaches("Preparing")


def test_the_api_server_takes_every_manifest(cluster):
    places = ["examples/*.yaml", "tests/frozen/*/manifests/*", "../shared/manifests/*"]
    for file in (file for place in places for file in PROJECT.glob(place)):
        text = file.read_text().replace("source: ./", "source: /")  # only the command line takes a relative path
        assert "(server dry run)" in cluster.kubectl("apply", "--dry-run=server", "--filename=-", input=text)
