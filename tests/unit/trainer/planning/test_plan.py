"""`slurmtune plan`, from a config alone."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmtune_api.job_spec import Hardware
from slurmtune_api.units import GIB
from slurmtune_trainer.planning import memory
from support.commands import slurmtune
from support.objects import profile_manifest, run_manifest
from support.stages import Stages

pytestmark = pytest.mark.slow
QWEN3_32B = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
}


@pytest.fixture(scope="module")
def large(tmp_path_factory, model):
    """Qwen3-32B's sizes, with a tiny tokenizer and no weights."""
    folder = tmp_path_factory.mktemp("large") / "model"
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(QWEN3_32B))
    return folder


@pytest.fixture
def plan(tmp_path, large, xlam):
    def plan(*options, memory="140Gi", storage=None, **spec):
        run = run_manifest(**{"model": {"source": str(large)}, "datasets": [{"source": str(xlam)}]} | spec)
        profile = profile_manifest(gpus={"memory": memory}, storage={"root": "/r"} | (storage or {}))
        (tmp_path / "run.yaml").write_text(f"{json.dumps(profile)}\n---\n{json.dumps(run)}")
        return slurmtune("plan", tmp_path / "run.yaml", "-o", "json", *options)

    return plan


def test_lora_takes_ddp_where_a_copy_fits_and_fsdp_where_none_does(plan):
    found = plan(resources={"gpus": 16}).json
    assert list(found) == ["data", "plan", "warnings"]
    assert (found["plan"]["trainableParameters"], found["plan"]["strategy"]) == (134_217_728, "ddp")
    assert (found["plan"]["checkpointGiB"], found["plan"]["steps"], found["data"]["rows"]) == (1.5, 1, 40)
    assert 61 < found["plan"]["memoryPerGpuGiB"] < 140
    tight = plan(memory="40Gi", resources={"gpus": 4}).json["plan"]
    assert (tight["strategy"], "a GPU has 40.0 GiB" in tight["why"]) == ("fsdp", True)


def test_full_tuning_takes_fsdp_and_400_gb_a_checkpoint(plan):
    spec = {"method": "full", "resources": {"gpus": 5}, "training": {"maxSteps": 100}}
    found = plan(**spec).json["plan"]
    assert (found["strategy"], found["trainableParameters"]) == ("fsdp", 32_762_123_264)
    assert found["checkpointGiB"] * GIB == pytest.approx(400e9, rel=0.03)
    assert found["storageGiB"] > 3 * found["checkpointGiB"]
    refused = plan(storage={"quota": "1Ti"}, **spec)
    assert (refused.code, "checkpoint.keep" in refused.err) == (2, True)
    assert plan(storage={"quota": "1Ti"}, checkpoint={"keep": 1}, **spec).code == 0


def test_what_cannot_fit_is_refused_with_remedies_that_are_true(plan):
    refused = plan(memory="24Gi")
    assert (refused.code, refused.out, "qlora would fit" in refused.err) == (2, "", True)
    enough = int(refused.err.partition(" GPUs would fit")[0].split()[-1])
    assert [plan(memory="24Gi", resources={"gpus": gpus}).code for gpus in (enough - 1, enough)] == [2, 0]
    assert plan(memory="24Gi", method="qlora").code == 0
    assert "qlora would not fit" in plan(memory="16Gi").err


def test_a_model_whose_layers_differ_is_planned(plan, large, tmp_path):
    folder = shutil.copytree(large, tmp_path / "gemma4")
    (folder / "config.json").write_text('{"model_type": "gemma4_text"}')
    assert "q_proj" in plan(model={"source": str(folder)}).json["plan"]["trainedLayers"]


def test_show_marks_what_is_trained(plan):
    rows = plan("--show", "2").json["rows"]
    assert len(rows) == 2
    assert rows[0].endswith(
        'for 0 days?<|im_end|>\n<|im_start|>assistant\n⟦<tool_call>\n{"name": "forecast", '
        '"arguments": {"city": "Oslo", "days": 0}}\n</tool_call><|im_end|>⟧'
    )


def test_pretraining_is_planned_from_a_sample(plan, texts):
    spec = {"task": "pretrain", "datasets": [{"source": str(texts)}], "resources": {"gpus": 16}}
    hours = [plan(**spec, data={"maxLength": 16}, training={"maxSteps": n}).json["plan"] for n in (10**4, 10**6)]
    assert hours[1]["estimatedGpuHours"] == pytest.approx(100 * hours[0]["estimatedGpuHours"], rel=0.05)


@pytest.mark.parametrize(
    ("name", "trainable"), [("Qwen3-32B", 134_217_728), ("Llama-3.1-8B", 41_943_040), ("Qwen3-30B-A3B", None)]
)
def test_published_configs_are_planned_with_no_tokenizer(plan, public_data, name, trainable):
    done = plan(model={"source": str(public_data / "model-configs" / name)})
    assert "tokens are guessed" in done.err
    assert trainable in (None, done.json["plan"]["trainableParameters"])
    assert ("experts.down_proj" in done.json["plan"]["trainedLayers"]) == (trainable is None)


@pytest.fixture(scope="module")
def study(tmp_path_factory, model, xlam):
    stages = Stages(tmp_path_factory.mktemp("study"), model, xlam)
    stages.run("prepare")
    return stages.workspace.load_prepared()


@settings(max_examples=50)
@given(st.sampled_from(["lora", "qlora", "full"]), st.integers(1, 64), st.integers(1_500, 1_800), st.integers(1, 99))
def test_more_gpus_or_more_memory_never_fit_worse(study, method, gpus, mebibytes, more):
    study = study.model_copy(update={"recipe": study.recipe.model_copy(update={"method": method})})

    def fits(gpus, mebibytes):
        return memory.choose_layout(study, Hardware(gpus=gpus, memory_bytes=mebibytes * 2**20)) is not None

    assert fits(gpus, mebibytes) <= min(fits(gpus + more, mebibytes), fits(gpus, mebibytes + more))
