"""gc on real folders through a real shell. Only kubectl is a stand-in; the end-to-end tests have the real one."""

import json
import os

import pytest

from slurmtune_api.status import Parent
from support.commands import slurmtune
from support.objects import a_run, a_sweep, an_endpoint, profile_manifest

KUBECTL = """#!/bin/sh
if [ "$1" = exec ]; then while [ "$1" != -- ]; do shift; done; shift; exec "$@"; fi
while [ "$1" != get ]; do shift; done; exec cat "{folder}/${{2%%.*}}.json"
"""
FINGERPRINT = "f" * 16


class Namespace:
    """`a` is a full tuning, `b` an adapter on it, `c` continues that adapter, and `spare` is unrelated."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("a", "spare"):
            self.store(name, "model", model="/models/base")
        self.store("b", "adapter", model=f"{self.result('a')}/model")
        self.store("c", "adapter", model=f"{self.result('a')}/model", adapter=f"{self.result('b')}/adapter")
        (folder / "kubectl").write_text(KUBECTL.format(folder=folder))
        (folder / "kubectl").chmod(0o755)
        access = {"pod": {"namespace": "slurm", "name": "login"}}
        profile = profile_manifest(storage={"root": str(folder)}, access=access)
        (folder / "slurmprofiles.json").write_text(json.dumps(profile))

    def result(self, name):
        return self.folder / "default" / name / FINGERPRINT

    def store(self, name, kind, **start):
        (self.result(name) / kind).mkdir(parents=True, exist_ok=True)
        (self.result(name) / "recipe.json").write_text(json.dumps({"start": start}))

    def parent(self, name):
        return Parent(directory=str(self.result(name).parent), fingerprint=FINGERPRINT)

    def succeeded(self, name):
        run = a_run(name=name)
        run.status.state, run.status.fingerprint, run.status.observed_generation = "Succeeded", FINGERPRINT, 1
        run.status.work.directory = str(self.result(name).parent)
        return run.wire()

    def gc(self, *objects):
        """Asks to remove every result."""
        for kind in ("FineTuneRun", "FineTuneSweep", "FineTuneEndpoint"):
            items = [one for one in objects if one["kind"] == kind]
            (self.folder / f"{kind.lower()}s.json").write_text(json.dumps({"items": items}))
        return slurmtune("gc", "-n", "default", "--delete", "--results", *self.left())

    def left(self):
        return sorted(path.parent.name for path in self.folder.glob(f"default/*/{FINGERPRINT}"))


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return Namespace(tmp_path)


def served(namespace):
    endpoint = an_endpoint(runs=["c"])
    endpoint.status.work.served = {"c": namespace.parent("c")}
    return [endpoint.wire()]


def waiting_child(namespace):
    run = a_run(model={"fromRun": "c"})
    run.status.work.parent = namespace.parent("c")
    return [run.wire()]


def through_a_link(namespace):
    (namespace.folder / "best").symlink_to(namespace.result("c") / "adapter")
    return [a_run(model={"source": "org/model", "adapter": f"{namespace.folder}/best"}).wire()]


def job_without_a_run(namespace):
    (jobs := namespace.result("c").with_name("jobs")).mkdir()
    (jobs / "sbatch-1-0.json").write_text(json.dumps({"exitCode": None}))
    return []


def naming(namespace):
    return {"model": {"source": "org/model", "adapter": f"{namespace.result('c')}/adapter/"}}


USERS = {
    "the run itself": lambda namespace: [namespace.succeeded("c")],
    "an endpoint": served,
    "a child that is not yet prepared": waiting_child,
    "a child that waits for its parent to come back": lambda _: [a_run(model={"fromRun": "c"}).wire()],
    "a student": lambda _: [a_run(task="distill", distill={"teacher": {"fromRun": "c"}}).wire()],
    "a run, by path": lambda namespace: [a_run(**naming(namespace)).wire()],
    "a run, through a link": through_a_link,
    "an endpoint, by path": lambda namespace: [an_endpoint(**naming(namespace)).wire()],
    "a sweep with runs to come": lambda namespace: [a_sweep(template=naming(namespace)).wire()],
    "a job without a run": job_without_a_run,
}


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
def test_all_that_can_be_reached_is_kept_however_many_runs_lie_between(namespace, user):
    namespace.store("c", "adapter", adapter=f"{namespace.result('b')}/adapter")  # so only b leads to a
    done = namespace.gc(*user(namespace))
    assert (done.code, namespace.left()) == (0, ["a", "b", "c"]), done.err
    assert done.out.count("kept: ") == 3


def test_what_comes_after_a_run_is_not_kept_for_it_and_a_cycle_ends(namespace):
    namespace.store("a", "model", model=f"{namespace.result('b')}/adapter", cached=f"/cache/models/{FINGERPRINT}")
    assert "kept: the run b needs it" in namespace.gc(namespace.succeeded("b")).out
    assert namespace.left() == ["a", "b"]
    assert (namespace.gc().code, namespace.left()) == (0, [])


@pytest.mark.parametrize("text", [None, '{"start": {"mo', "\0\0"], ids=["missing", "cut short", "zeroed"])
def test_nothing_is_removed_if_a_link_in_the_chain_cannot_be_read(namespace, text):
    (recipe := namespace.result("b") / "recipe.json").unlink()
    if text:
        recipe.write_text(text)
    done = namespace.gc(namespace.succeeded("c"))
    assert (done.code, namespace.left()) == (1, ["a", "b", "c", "spare"])
    assert f"cannot tell what the run c needs, since {recipe}" in done.err


def test_nothing_is_removed_if_an_object_cannot_be_read(namespace):
    (run := namespace.succeeded("c"))["spec"]["task"] = "from-a-later-release"
    done = namespace.gc(run)
    assert (done.code, namespace.left()) == (1, ["a", "b", "c", "spare"])
    assert "spec.task" in done.err
