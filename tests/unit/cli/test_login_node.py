"""The commands over a real store, on a login node whose Slurm is out of reach."""

import json
import os
import shutil
from pathlib import Path

import pytest

import slurmtune as api
from localcluster.machine import PROJECT
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster import shared_disk
from slurmtune_cli.manifest import read_documents
from slurmtune_operator.standalone.profile import load_profile
from slurmtune_operator.standalone.store import Store
from support.commands import slurmtune
from support.objects import endpoint_manifest, run_manifest, sweep_manifest

TOKEN = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "token"}}}]
MANIFESTS = [*PROJECT.glob("examples/*.yaml"), *PROJECT.glob("../shared/manifests/*")]


class Here:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "shared/runs"
        (file := folder / "config/slurmtune/profile.yaml").parent.mkdir(parents=True)
        file.write_text(json.dumps({"spec": {"storage": {"root": str(self.root)}}}))
        self.root.mkdir(parents=True)

    @property
    def store(self):
        return Store(load_profile())

    def submit(self, *documents, folder="."):
        (file := self.folder / folder / "run.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
        return slurmtune("submit", "--detach", file)

    def spec(self, name="run"):
        return self.store.get(FineTuneRun, "default", name)["spec"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for program in ("sh", "tar", "mkdir", "mktemp", "rm", "mv", "chmod", "sha256sum", "du", "find", "grep"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("HF_TOKEN", "SLURMTUNE_API_KEY", "TOKEN"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "node").mkdir()
    monkeypatch.setattr(shared_disk, "NODE_FOLDERS", [str(tmp_path / "node")])
    return Here(tmp_path)


def test_the_profile_file_chooses_slurm_unless_a_flag_names_kubernetes(here):
    assert "has no runs" in slurmtune("list").out
    assert all("needs kubectl" in slurmtune("list", flag).err for flag in ("--context=a", "--kubeconfig=a"))
    (here.folder / "config/slurmtune/profile.yaml").write_text("spec: {storage: {rot: /}}")
    done = slurmtune("list")
    assert (done.code, "profile.yaml: spec.storage" in done.err) == (2, True), done.err


@pytest.mark.parametrize("file", [one for one in MANIFESTS if one.name != "profile.yaml"], ids=lambda one: one.name)
def test_a_manifest_for_kubernetes_is_taken_as_it_is(here, monkeypatch, file):
    for name in ("HF_TOKEN", "SLURMTUNE_API_KEY"):
        monkeypatch.setenv(name, "a secret")
    done = slurmtune("submit", "--detach", file)
    assert (done.code, "kubectl" in done.err) == (0, False), done.err
    wanted = {(one["kind"], one["metadata"]["name"]) for one in read_documents(file) if one["kind"] != "SlurmProfile"}
    assert wanted <= {(one["kind"], one["name"]) for one in slurmtune("list", "-o", "json").json}
    assert slurmtune("submit", "--detach", file).err.count(", unchanged.") == len(wanted)


def test_a_missing_secret_is_named_and_nothing_is_stored(here):
    for document, name in [
        (run_manifest(env=TOKEN), "TOKEN"),
        (sweep_manifest(template={"env": TOKEN}), "TOKEN"),
        (endpoint_manifest(), "SLURMTUNE_API_KEY"),
    ]:
        done = here.submit(run_manifest("innocent"), document)
        assert (done.code, f"needs {name} from your environment" in done.err) == (2, True), done.err
    assert not here.store.everything()


def test_a_secret_is_kept_for_the_user_alone_and_renewed(here, monkeypatch):
    monkeypatch.setenv("TOKEN", "first-é")
    assert here.submit(run_manifest(env=TOKEN)).code == 0
    monkeypatch.delenv("TOKEN")
    assert "unchanged" in here.submit(run_manifest(env=TOKEN)).err
    assert here.store.secret("default", "mine", "token") == "first-é".encode()
    assert "first" not in json.dumps(here.store.get(FineTuneRun, "default", "run"))
    kept = [*(folder := here.store.records.folder / "secrets").rglob("*"), folder]
    assert not any(path.stat().st_mode & 0o077 for path in kept)
    monkeypatch.setenv("TOKEN", "second")
    assert slurmtune("rerun", "run").code == 0
    assert here.store.secret("default", "mine", "token") == b"second"


def test_a_secret_in_the_file_comes_before_the_environment(here, monkeypatch):
    monkeypatch.setenv("TOKEN", "exported")
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "data": {"token": "b3du"}}
    done = here.submit(secret, {"kind": "ConfigMap"}, run_manifest(env=TOKEN))
    assert ("The ConfigMap is left out" in done.err, here.store.secret("default", "mine", "token")) == (True, b"own")
    assert here.submit(secret | {"data": {"token": "no base64"}}, run_manifest()).code == 2
    assert "the kind FinetuneRun" in here.submit(run_manifest(), run_manifest("typo") | {"kind": "FinetuneRun"}).err


def test_the_hub_token_is_passed_on_until_it_is_set_to_nothing(here, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a")
    here.submit(run_manifest())
    (variable,) = here.spec()["env"]
    assert here.store.secret("default", *variable["valueFrom"]["secretKeyRef"].values()) == b"hf_a"
    monkeypatch.delenv("HF_TOKEN")
    assert "unchanged" in here.submit(run_manifest()).err
    monkeypatch.setenv("HF_TOKEN", "")
    here.submit(run_manifest())
    assert "env" not in here.spec() and not here.store.secret("default", "environment", "HF_TOKEN")


@pytest.mark.parametrize(
    ("folder", "is_relative", "size", "way"),
    [
        ("shared", True, 1, "copied"),
        ("shared", True, 100, "linked"),
        ("shared", False, 1, "left"),
        ("node", True, 100, "copied"),
        ("node", False, 1, "copied"),
    ],
)
def test_a_file_ends_where_the_nodes_can_read_it(here, monkeypatch, folder, is_relative, size, way):
    monkeypatch.setattr(shared_disk, "LINK_ABOVE_BYTES", 10)
    (file := here.folder / folder / "rows.jsonl").write_text("a" * size)
    run = run_manifest(datasets=[{"source": "./rows.jsonl" if is_relative else str(file)}])
    assert here.submit(run, folder=folder).code == 0
    placed = Path(here.spec()["datasets"][0]["source"])
    assert ("left" if placed == file else "linked" if placed.is_symlink() else "copied") == way
    assert placed.read_text() == "a" * size and placed.is_relative_to(here.folder / "shared")
    file.write_text("b" * (size + 1))
    assert ("unchanged" if way == "left" else "edited") in here.submit(run, folder=folder).err


def test_suspend_outlasts_a_submit_and_no_command_guesses_what_to_stop(here, monkeypatch):
    monkeypatch.setenv("SLURMTUNE_API_KEY", "key")
    here.submit(run_manifest(), endpoint_manifest("run"))
    for command in ("suspend", "resume", "delete"):
        assert "Write ftr/run or fte/run" in slurmtune(command, "run").err
    assert "It has: run" in slurmtune("delete", "fte/run", "other").err
    assert slurmtune("delete", "fte/run").code == slurmtune("suspend", "run").code == 0
    here.submit(run_manifest(training={"epochs": 2}))
    assert here.spec()["suspend"]
    assert (slurmtune("resume", "run").code, "suspend" in here.spec()) == (0, False)
    assert api.get("run").name == api.submit(run_manifest()).name
    assert (slurmtune("delete", "run").code, here.store.everything()) == (0, {})


@pytest.mark.parametrize("namespace", ["default/", "./default", "../runs/default"])
def test_gc_takes_no_other_spelling_of_a_namespaces_folder(here, namespace):
    here.submit(run_manifest(suspend=True))
    (checkpoints := here.root / "default/run" / ("f" * 16) / "checkpoints").mkdir(parents=True)
    done = slurmtune("gc", "--delete", "-n", namespace)
    assert (done.code, "a namespace has" in done.err, checkpoints.exists()) == (2, True, True)


def test_a_damaged_record_stops_gc_and_can_be_deleted(here):
    here.submit(run_manifest(), run_manifest("whole"))
    for file in here.store.records.folder.glob("finetuneruns/default/run/*.json"):
        file.write_text("{")
    listed = slurmtune("list")
    assert (listed.code, "whole" in listed.out, listed.err.count("Skipped")) == (0, True, 1), listed.err
    assert all(
        "delete the FineTuneRun run" in slurmtune(*words).err.splitlines()[-1] for words in (["gc"], ["status", "run"])
    )
    assert slurmtune("delete", "run").code == slurmtune("gc").code == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_gc_and_push_leave_another_users_folders_alone(here):
    for name in ("mine", "theirs"):
        (here.root / "default" / name / ("f" * 16) / "checkpoints").mkdir(parents=True)
    os.chown(here.root / "default/theirs", 12345, 12345)
    assert slurmtune("gc", "--delete").code == 0
    assert [path.parts[-3] for path in here.root.glob("default/*/*/checkpoints")] == ["theirs"]
    (file := here.folder / "rows.jsonl").write_text("{}")
    os.chown((theirs := Path(slurmtune("push", file).out.strip())).parent, 12345, 12345)
    assert Path(slurmtune("push", file).out.strip()) != theirs
