"""A cleaner deletes files and leaves folders, or a copy breaks off. What is not whole is made again, or refused."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from localcluster.machine import PROJECT
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.files import MANIFEST, atomic_write
from slurmtune_trainer.core.integrity import find_damage
from slurmtune_trainer.stages import train
from support.archives import unpack
from support.endpoints import Endpoint
from support.hub import hub_handler, pointing_at, serving
from support.stages import Stages, terminate
from support.tiny import alpaca_rows, assert_same_weights, write_jsonl

pytestmark = pytest.mark.slow
QUICK = {"evaluation": {"prompts": 0}}
SHORT = {"training": {"maxSteps": 2, "learningRate": 1e-2}}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def files_in(*folders):
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())


def contents_of(folder):
    return {path.name: path.read_bytes() for path in files_in(folder) if path.name not in ("README.md", MANIFEST)}


def next_stage(stages):
    return stages.run("prepare").next


def child_of(parent, root, rows, **recipe):
    return Stages(root, {"fromRun": "parent"}, rows, QUICK | {"parent": str(parent.workspace.results)}, **recipe)


@pytest.fixture(scope="module")
def merged(tmp_path_factory, model, alpaca):
    root = tmp_path_factory.mktemp("merged")
    held = write_jsonl(root / "held.jsonl", alpaca_rows(3))
    job_spec = {"evaluation": {"prompts": 0, "datasets": [{"source": str(held)}]}, "output": {"merge": True}}
    stages = Stages(root, model, alpaca, job_spec, **SHORT)
    stages.scores = stages.finish().scores
    return stages


@pytest.mark.extended
def test_a_run_ends_the_same_whichever_file_is_lost_or_cut_short(merged):
    workspace, chance, fingerprint = merged.workspace, random.Random(0), merged.fingerprint
    weights = [contents_of(folder) for folder in (workspace.adapter, workspace.model)]
    of_weights = files_in(workspace.adapter, workspace.model)  # each costs a job, and the next test takes them all
    paths = [path for path in files_in(workspace.cache, workspace.results) if path not in of_weights]
    paths += [*workspace.results.glob("*/*.safetensors"), *chance.sample(of_weights, 2)]
    assert {"rows.arrow", "tuned.json", "adapter_model.safetensors", "model.safetensors"} <= {one.name for one in paths}
    for path in filter(Path.exists, paths):
        chance.choice([cut, Path.unlink])(path)
        if path.is_relative_to(workspace.cache):  # only a run with work left reads the cache
            shutil.rmtree(workspace.results / "scores")
            merged.fingerprint = chance.choice([fingerprint, None])
        report = merged.finish()
        assert (report.fingerprint, report.scores) == (fingerprint, merged.scores), path
        assert report.files == ["adapter", "model", "report.html"], path
        assert [contents_of(folder) for folder in (workspace.adapter, workspace.model)] == weights, path


def test_a_manifest_notices_the_loss_or_shortening_of_each_file(merged, tmp_path):
    workspace = merged.workspace
    for kind in ("adapter", "model"):
        shutil.rmtree(workspace.results / kind)
    merged.finish()
    for kind in ("adapter", "model"):
        for name in contents_of(workspace.results / kind):
            for harm in (cut, Path.unlink):
                copy = shutil.copytree(workspace.results / kind, tmp_path / kind, dirs_exist_ok=True)
                assert not find_damage(copy, kind)
                harm(copy / name)
                assert find_damage(copy, kind).startswith(name)


@pytest.mark.parametrize(("pattern", "kind"), [("**/finished/*/adapter", "adapter"), ("**/tokens/*", "tokens")])
def test_what_was_stored_without_a_manifest_is_checked_by_its_contents(tmp_path, pattern, kind):
    unpack(PROJECT / "tests/frozen/0.1.0/storage.tar.xz", tmp_path)
    (folder,) = tmp_path.glob(pattern)
    for path in (path for path in files_in(folder) if path.name != "README.md"):
        whole = path.read_bytes()
        # Half of a template is still text.
        for harm in (Path.unlink, lambda file: file.write_bytes(b""), *[cut] * (path.suffix != ".jinja")):
            assert not find_damage(folder, kind)
            harm(path)
            assert find_damage(folder, kind).startswith(path.name)
            path.write_bytes(whole)


def test_a_model_without_a_manifest_needs_every_shard(merged, tmp_path):
    copy = shutil.copytree(merged.workspace.model, tmp_path / "model", ignore=shutil.ignore_patterns(MANIFEST))
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (copy / "model.safetensors").rename(copy / shards[0])
    assert find_damage(copy, "model") == "model.safetensors is missing"
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    assert find_damage(copy, "model") == f"{shards[1]} is missing"
    shutil.copy(copy / shards[0], copy / shards[1])
    assert not find_damage(copy, "model")


def test_the_first_whole_folder_is_kept_and_a_damaged_one_is_replaced(tmp_path):
    def publish(text):
        with atomic_write(tmp_path / "folder", with_manifest=True) as draft:
            draft.mkdir()
            (draft / "file").write_text(text)
        return (tmp_path / "folder/file").read_text()

    assert (publish("first"), publish("second")) == ("first", "first")
    cut(tmp_path / "folder/file")
    assert (publish("third"), [path.name for path in tmp_path.iterdir()]) == ("third", ["folder"])


def test_weights_that_are_trained_again_are_scored_merged_and_pushed_again(merged):
    workspace = merged.workspace
    (mark := merged.root / "directory/pushed/repo").parent.mkdir()
    mark.write_text(str(workspace.model))
    for path in files_in(workspace.adapter):
        path.unlink()
    with pytest.raises(StageError) as raised:
        merged.run("evaluate")
    assert (raised.value.code, next_stage(merged)) == (Exit.FILES_MISSING, "train")
    report = merged.run("train")
    assert (report.next, report.scores, report.files, mark.exists()) == ("evaluate", None, ["adapter"], False)
    assert merged.finish().scores == merged.scores


def test_checkpoints_outlive_a_result_that_goes_at_once(tmp_path, model, alpaca, monkeypatch):
    stages = Stages(tmp_path, model, alpaca, QUICK)
    with pytest.raises(StageError):
        stages.train(at_step={2: terminate})
    monkeypatch.setattr(train, "publish_result", lambda *_: stages.workspace.adapter.mkdir())
    with pytest.raises(StageError) as raised:
        stages.run("train")
    assert raised.value.code == Exit.FILES_MISSING
    assert list(stages.workspace.scratch.glob("step-*"))


def test_dpo_ends_the_same_when_its_reference_and_checkpoint_are_cut_short(tmp_path, model, pairs):
    broken, unbroken = (Stages(tmp_path / name, model, pairs, QUICK, task="dpo") for name in "ab")
    with pytest.raises(StageError):
        broken.train(at_step={2: terminate})
    for pattern in ("reference/*", "step-*/*.distcp"):
        cut(next(broken.workspace.scratch.glob(pattern)))
    assert_same_weights(broken.train(), unbroken.train(), exactly=True)


@pytest.mark.parametrize("harm", [cut, Path.unlink])
def test_random_first_weights_are_made_again(tmp_path, model, alpaca, harm):
    stages = Stages(tmp_path, {"source": str(model), "fromScratch": True}, alpaca)
    stages.run("prepare")
    whole = contents_of(start := Path(stages.workspace.load_prepared().start.model))
    harm(start / "model.safetensors")
    assert (next_stage(stages), contents_of(start)) == ("train", whole)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_nothing_starts_from_a_damaged_result(tmp_path, model, alpaca, method):
    parent = Stages(tmp_path / "parent", model, alpaca, QUICK, method=method, **SHORT)
    result = parent.train()
    child, endpoint = child_of(parent, tmp_path / "child", alpaca), Endpoint(tmp_path / "endpoint", {"parent": parent})
    by_path = {"source": str(result)} if method == "full" else {"source": str(model), "adapter": str(result)}
    fingerprint = child.run("prepare").fingerprint
    endpoint.prepare()

    (result / "chat_template.jinja").unlink()
    assert endpoint.serve().code == Exit.FILES_MISSING
    for start in (child.finish, endpoint.prepare, Stages(tmp_path / "named", by_path, alpaca).finish):
        with pytest.raises(InputError, match=r"chat_template\.jinja is missing\. Rerun") as raised:
            start()
        assert raised.value.reason == "ResultDamaged"

    parent.train()
    (result / MANIFEST).unlink()  # as an earlier release left it
    assert child.run("prepare", fingerprint=None).fingerprint == fingerprint


def test_a_grandchild_names_the_damaged_adapter_that_its_parent_continued(tmp_path, model, alpaca):
    first = Stages(tmp_path / "first", model, alpaca, QUICK, **SHORT)
    first.train()
    (second := child_of(first, tmp_path / "second", alpaca, **SHORT)).train()
    (first.result / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=f"{first.result} is damaged"):
        child_of(second, tmp_path, alpaca).run("prepare")
    shutil.rmtree(first.workspace.results)
    with pytest.raises(InputError, match=f"{first.result} has changed"):
        child_of(second, tmp_path, alpaca).run("prepare")


def test_an_endpoint_writes_its_damaged_tokenizer_again(tmp_path, model):
    (endpoint := Endpoint(tmp_path, model={"source": str(model)})).prepare()
    whole = contents_of(folder := next(tmp_path.glob("directory/tokenizers/*")))
    cut(folder / "tokenizer.json")
    assert endpoint.serve().code == Exit.FILES_MISSING
    endpoint.prepare()
    assert contents_of(folder) == whole


def test_each_damaged_file_of_a_model_from_the_hub_is_downloaded_again(tmp_path, model, alpaca):
    published = contents_of(model)
    with pointing_at(hub_handler({"org/tiny": published}, {})):
        stages = Stages(tmp_path, "org/tiny", alpaca)
        fingerprint = stages.run("prepare").fingerprint
        snapshot = Path(stages.workspace.load_prepared().start.model)
        for name in published:
            for harm in (cut, Path.unlink):
                harm((snapshot / name).resolve())
                assert (stages.run("prepare").fingerprint, contents_of(snapshot)) == (fingerprint, published)


def test_a_data_file_from_the_hub_that_has_lost_whole_lines_is_downloaded_again(tmp_path):
    rows = b'{"text": "one"}\n{"text": "two"}\n'
    script = """
from slurmtune_trainer.hub.client import dataset_file
from support.hub import COMMIT
url = f"hf://datasets/org/rows@{COMMIT}/train.jsonl"
path = dataset_file("org/rows", url)
path.write_text(path.read_text().splitlines(keepends=True)[0])
print(dataset_file("org/rows", url).read_text(), end="")
"""
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving(hub_handler({"org/rows": {"train.jsonl": rows}}, {})) as address:
        env = others | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)}
        assert subprocess.check_output([sys.executable, "-c", script], env=env, cwd=PROJECT / "tests") == rows
