"""The examples on the local cluster, scaled down to a tiny model, generated rows and a few steps."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
from ruamel.yaml import YAML

from localcluster.machine import JOB_USER, PROJECT
from slurmtune_trainer.core.records import LossHistory, load
from support.bench import condition
from support.hub import Account, hub_handler, serving
from support.tiny import alpaca_rows, logits_of, write_jsonl

pytestmark = pytest.mark.xdist_group("busy")
FEW_STEPS = {"maxSteps": 12, "batchSize": 4, "learningRate": 5e-3}


def apply(bench, file, name, rows, **changes):
    (spec,) = [
        run["spec"] for run in YAML(typ="safe").load_all(PROJECT / "examples" / file) if run["metadata"]["name"] == name
    ]
    spec = {"data": {}, "resources": {"gpus": 1}} | spec | {"training": FEW_STEPS}
    spec["model"] |= {"source": str(bench.storage / "model")} if "source" in spec["model"] else {}
    template = {key: value for key, value in spec["datasets"][0].items() if key == "template"}
    spec["datasets"] = [{"source": str(shutil.copyfile(rows, bench.storage / f"{name}{rows.suffix}"))} | template]
    spec["evaluation"] = spec.get("evaluation", {}) | {"prompts": 2, "maxNewTokens": 4}
    return bench.apply(name, **spec | changes)


def assert_it_learned(status):
    losses = load(LossHistory, Path(status["reportPath"]).with_name("training.json")).losses
    assert sum(losses[-3:]) < sum(losses[:3])


def test_each_kind_of_run_succeeds(bench, model, alpaca, texts, pairs):
    pushed, ssd = {}, bench.storage / "ssd"
    storage = bench.cluster.profile()["spec"]["storage"] | {"nodeLocal": str(ssd / "{user}"), "quota": "1Gi"}
    with serving(hub_handler(pushed, {}, {"hf_of_ada": Account("ada")})) as hub:
        bench.secret("huggingface", token="hf_of_ada")
        token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "huggingface", "key": "token"}}}
        dpo = apply(bench, "sft-then-dpo.yaml", "dpo", pairs)
        assert "sft does not exist" in dpo.reaches("Pending", "WaitingForRun")["message"]
        sft = apply(bench, "sft-then-dpo.yaml", "sft", alpaca, data={"holdoutRows": 0})
        qlora = apply(bench, "qlora.yaml", "qlora", alpaca)
        full = apply(bench, "full.yaml", "full", alpaca, resources={"gpus": 1})
        math = apply(bench, "math.yaml", "word-problems", PROJECT / "examples/word-problems.csv")
        pretrain = apply(
            bench,
            "pretrain.yaml",
            "pretrain",
            texts,
            profile=bench.profile("local-disks", storage=storage),
            data={"maxLength": 16},
            resources={"gpus": 2, "nodes": 2, "strategy": "fsdp"},
            checkpoint={"every": 5},
            output={"hub": {"repo": "ada/pretrained"}},
            env=[token, {"name": "HF_ENDPOINT", "value": hub}],
        )
        cramped = bench.profile("cramped", gpus={"emulated": True, "memory": "1536.2Mi"})  # CUDA's share, and a little
        tuned = {"source": full.succeeds()["modelPath"]}
        rescore = apply(bench, "evaluate.yaml", "evaluate", alpaca, model=tuned, profile=cramped)
        predict = apply(bench, "predict.yaml", "predict", alpaca, model={"fromRun": "sft"}, resources={"gpus": 1})
        for run in (sft, qlora, full, pretrain, dpo):
            assert_it_learned(run.succeeds())

    for run in (qlora, full, pretrain):
        assert (logits_of(run.last["modelPath"]) - logits_of(model)).abs().max() > 0.01
        evaluations = [1] if run is full else [1, 0]  # the merge and the push hold no GPU
        assert [job["stage"] for job in run.last["jobs"]][:2] == ["prepare", "train"]
        assert [job["gpus"] for job in run.last["jobs"][2:]] == evaluations
    assert ("adapterPath" in qlora.last, "adapterPath" in full.last) == (True, False)
    assert (pretrain.last["plan"]["strategy"], pretrain.last["jobs"][1]["nodes"]) == ("fsdp", "node[1-2]")
    assert ("Staged the tokens" in pretrain.logs(), list((ssd / JOB_USER).iterdir())) == (True, [])
    assert "model.safetensors" in pushed["ada/pretrained"]
    assert list(Path(pretrain.last["reportPath"]).with_name("tensorboard").iterdir())
    assert all(job["stage"] in Path(full.last["reportPath"]).read_text() for job in full.last["jobs"])

    scores = dpo.last["scores"]
    assert scores["tuned"]["preferenceAccuracy"] >= scores["base"]["preferenceAccuracy"]
    assert (rescore.succeeds()["scores"]["rows"], rescore.outcomes("train")) == (40, [])
    assert rescore.job["gpus"] > 1

    hours = full.accounted_hours()
    full.edit(evaluation={"gate": [{"metric": "loss", "max": 0.01}]})
    assert full.reaches("Failed", "GateFailed")["modelPath"]
    assert full.accounted_hours() == hours

    stages = [(job["stage"], job["gpus"]) for job in math.succeeds()["jobs"]]
    assert stages == [("prepare", 0), ("train", 1), ("evaluate", 1), ("evaluate", 0)]
    assert math.last["headline"].startswith("answer ") and math.last["headline"] in math.kubectl("get")
    math.edit(evaluation={"graders": [{"name": "any", "type": "regex", "pattern": "^"}]})
    assert [job["gpus"] for job in math.succeeds()["jobs"][4:]] == [0, 0]
    assert math.last["headline"] == "any 100% -> 100%"

    predicted = [json.loads(line) for line in Path(predict.succeeds()["predictionsPath"]).read_text().splitlines()]
    assert predicted == [row | {"prediction": ANY} for row in alpaca_rows()]

    sft.edit(training={"seed": 1}, budget={"gpuHours": 1e-6})
    assert len(dpo.until(lambda status: condition(status, "Stale"))["jobs"]) == 3


@pytest.mark.extended
def test_rewards_and_a_teacher_on_two_nodes(bench):
    two_nodes = {"resources": {"gpus": 2, "nodes": 2}, "evaluation": {"prompts": 4, "maxNewTokens": 6}}
    calls = PROJECT / "examples/home-assistant.jsonl"
    apply(bench, "sft-then-rft.yaml", "calls-sft", calls, data={"holdoutRows": 0})
    hopeless = apply(bench, "sft-then-rft.yaml", "calls-rft", calls, resources={"gpus": 1})
    length = "def grade(sample, item):\n    return min(len(sample['output_text']) / 50, 1)"
    rft = {"rewards": [{"name": "long", "type": "python", "source": length}], "maxNewTokens": 6}
    prompts = write_jsonl(bench.storage / "prompts.jsonl", [{"prompt": row["input"]} for row in alpaca_rows()])
    rows = {"datasets": [{"source": str(prompts)}], "data": {}, "training": FEW_STEPS} | two_nodes
    rewarded = bench.apply("rewarded", task="rft", rft=rft, switches=["slow"], **rows)
    distill = {"teacher": {"fromRun": "rewarded"}, "maxNewTokens": 6}
    student = bench.apply("student", task="distill", distill=distill, **rows)

    rewarded.trains()
    rewarded.edit(suspend=True)
    assert 0 < rewarded.reaches("Suspended")["progress"]["reward"] < 1
    rewarded.edit(suspend=False)
    scores = rewarded.succeeds()["scores"]
    assert "loss" not in scores["tuned"] and scores["tuned"]["graders"]["long"] > scores["base"]["graders"]["long"]
    scores = student.succeeds()["scores"]
    assert scores["tuned"]["teacher.kl"] < scores["base"]["teacher.kl"]
    assert "none of 32 prompts" in hopeless.reaches("Failed", "NoRewardSignal")["message"]
    assert len(hopeless.outcomes()) == 1
