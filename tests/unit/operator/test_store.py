"""The store on shared files, under concurrent writers, kills, a full disk and damage."""

import asyncio
import errno
import json
import os
import signal
import subprocess
from itertools import count
from pathlib import Path

import pytest

from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_operator.ports import ConflictError, Event, InvalidObjectError, Key
from slurmtune_operator.standalone.profile import saved_profile
from slurmtune_operator.standalone.records import DamagedError, Records, StoreError
from slurmtune_operator.standalone.store import Store, now
from slurmtune_operator.standalone.store_api import StoreApi
from slurmtune_operator.sweep.reconciler import reconcile_sweep
from support.objects import a_standalone_profile, run_manifest, sweep_manifest

RUN, NOBODY = (FineTuneRun, "default", "run"), 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs a second user")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def store(tmp_path):
    return Store(a_standalone_profile(tmp_path))


def fork(work):
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def version_file(store, name="run"):
    (file,) = (store.records.folder / "finetuneruns/default" / name).glob("*.json")
    return file


def test_applying_is_an_edit_that_keeps_status_and_what_commands_have_set(store):
    store.apply(run_manifest(retries=1, training={"seed": 1, "epochs": 2}))
    first = store.get(*RUN)
    store.write(first, first | {"status": {"state": "Training"}})
    store.patch(*RUN, {"spec": {"suspend": True}, "metadata": {"annotations": {"a": "b"}, "uid": "forged"}})
    for _ in range(2):
        store.apply(run_manifest(training={"seed": 2}) | {"status": {"state": "Succeeded"}})
    found = store.get(*RUN)
    assert found["spec"] == run_manifest(training={"seed": 2}, suspend=True)["spec"]
    assert (found["status"], found["metadata"]["annotations"]) == ({"state": "Training"}, {"a": "b"})
    assert (found["metadata"]["generation"], found["metadata"]["uid"]) == (3, first["metadata"]["uid"])
    with pytest.raises(ConflictError):
        store.write(first, first)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (run_manifest(taks="sft"), "spec.taks: unknown field"),
        (run_manifest("../up"), "must be a Kubernetes name"),
        (run_manifest(namespace="a.b"), "a namespace has at most 63"),
        (run_manifest(budget={"gpuHours": float("nan")}), "finite"),
        (run_manifest() | {"kind": "Pod"}, "only a FineTuneRun"),
        (run_manifest() | {"metadata": "run"}, "metadata"),
    ],
)
def test_what_is_not_valid_is_refused_and_leaves_nothing(store, tmp_path, manifest, words):
    with pytest.raises(InvalidObjectError, match=words):
        store.apply(manifest)
    store.apply(run_manifest(), dry_run=True)
    assert store.get(FineTuneRun, "..", "..") is None
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_takes_its_runs_along_and_each_waits_for_its_finalizer(store):
    api = StoreApi(store)
    store.apply(sweep_manifest())
    asyncio.run(reconcile_sweep(Key("default", "sweep", "FineTuneSweep"), api, now()))
    (run,) = asyncio.run(api.all(FineTuneRun, "default", "sweep"))
    asyncio.run(api.write_finalizers(run, ["job"]))
    store.add_event(run, Event("Normal", "Submitted", "Job 1."))
    store.delete(FineTuneSweep, "default", "sweep")
    (left,) = asyncio.run(api.all(FineTuneRun, "default"))
    assert left.metadata.deletion_timestamp and [event["reason"] for event in store.events(left)] == ["Submitted"]
    with pytest.raises(InvalidObjectError, match="is being deleted"):
        store.apply(run_manifest(left.metadata.name))
    asyncio.run(api.write_finalizers(left, []))
    assert files_in(store.records.folder) == []


def test_only_their_user_can_read_secrets_whatever_the_umask(store):
    umask = os.umask(0)
    try:
        store.put_secret("default", "hub", "token", b"old")
        store.put_secret("default", "hub", "token", b"\xff new")
    finally:
        os.umask(umask)
    assert (store.secret("default", "hub", "token"), store.secret("other", "hub", "token")) == (b"\xff new", None)
    assert not [path for path in [store.records.folder, *store.records.folder.rglob("*")] if path.stat().st_mode & 0o77]
    assert len(list(store.records.folder.rglob("*.json"))) == 1


def test_the_format_is_as_stated(store):
    store.apply(run_manifest())
    version = store.get(*RUN)["metadata"]["resourceVersion"]
    folder = "finetuneruns/default/run"
    assert files_in(store.records.folder) == [f"{folder}/{version}.json", f"{folder}/current/{version}"]
    content = json.loads(version_file(store).read_text())
    assert (content["format"], content["object"]["spec"]) == (1, run_manifest()["spec"])


def test_format_1_as_first_written_is_read(store):
    """These texts never change."""
    records = {
        "finetuneruns/default/run": '{"format": 1, "applied": {}, "object": {"kind": "FineTuneRun", "status": {}, '
        '"metadata": {"name": "run", "namespace": "default", "uid": "u", "generation": 2}, '
        '"spec": {"model": {"source": "a/b"}, "datasets": [{"source": "/d"}]}}}',
        "secrets/default/hub": '{"format": 1, "data": {"token": "YQ=="}}',
        "events/u": '{"format": 1, "events": [{"reason": "Submitted"}]}',
        "profile": '{"format": 1, "user": "ada", "profile": {"spec": {"storage": {"root": "/r"}}}}',
    }
    for name, text in records.items():
        (folder := store.records.folder / name / "current").mkdir(parents=True)
        (folder / "7-ab").touch()
        folder.with_name("7-ab.json").write_text(text)
    (run,) = asyncio.run(StoreApi(store).all(FineTuneRun, "default"))
    assert (run.unreadable, run.metadata.resource_version, store.events(run)[0]["reason"]) == (
        None,
        "7-ab",
        "Submitted",
    )
    assert (store.secret("default", "hub", "token"), saved_profile(store.records).user) == (b"a", "ada")


def test_writers_at_once_lose_no_update_and_readers_always_find_one(tmp_path):
    def add():
        records = Records(tmp_path)
        for _ in range(60):
            records.update("a/counter", lambda before: {"n": (before or {"n": 0})["n"] + 1})
            assert records.read("a/counter")
            records.update("a/fleeting", lambda before: None if before else {"n": 0})

    assert list(map(exit_code, [fork(add) for _ in range(4)])) == [0] * 4
    assert Records(tmp_path).read("a/counter").content == {"n": 240}
    assert Records(tmp_path).read("a/fleeting") is None


def test_a_writer_that_slept_through_a_deletion_loses(tmp_path):
    records = Records(tmp_path)
    old = records.write("a", {"n": 1}, "")
    records.delete("a", old)
    with pytest.raises(ConflictError):
        records.write("a", {"n": 2}, old)
    records.write("a", {"n": 3}, "")
    for replaces in (old, ""):
        with pytest.raises(ConflictError):
            records.write("a", {"n": 4}, replaces)
    assert records.read("a").content == {"n": 3}


def test_a_rename_that_nfs_repeats_counts_once(tmp_path, monkeypatch):
    rename, records = os.rename, Records(tmp_path)
    monkeypatch.setattr(os, "rename", lambda *paths: (rename(*paths), rename(*paths)))
    for _ in range(2):
        records.update("a", lambda before: {"n": (before or {"n": 0})["n"] + 1})
    assert records.read("a").content == {"n": 2}


@pytest.mark.parametrize(("before", "after"), [(None, {"n": 1}), ({"n": 1}, {"n": 2}), ({"n": 1}, None)])
def test_a_kill_before_any_call_leaves_the_old_or_the_new(tmp_path, before, after):
    def write_until_killed():
        calls = count()
        for name in ("open", "fsync", "rename", "mkdir", "unlink", "rmdir"):

            def call(*arguments, real=getattr(os, name), **options):  # noqa: B008
                if next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)

            setattr(os, name, call)
        records.update("a/b", lambda _: after)

    outcomes = []
    for step in count():
        records = Records(tmp_path / str(step))
        records.update("a/b", lambda _: before)
        code = exit_code(fork(write_until_killed))
        outcomes.append((found := records.read("a/b")) and found.content)
        records.update("a/b", lambda _: {"n": 3})
        assert records.read("a/b").content == {"n": 3}
        if code != -signal.SIGKILL:
            break
    assert code == 0 and before in outcomes
    assert outcomes == [before] * outcomes.count(before) + [after] * outcomes.count(after)


@pytest.mark.parametrize("limit", ["size=256k", "nr_inodes=64"])
def test_a_full_disk_loses_nothing(tmp_path, limit):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", limit, "small", tmp_path], capture_output=True).returncode:
        pytest.skip("it needs the right to mount")
    try:
        store = Store(a_standalone_profile(tmp_path))
        for name in ("run", "spare"):
            store.apply(run_manifest(name))
        before, kept = store.get(*RUN), files_in(store.records.folder)
        with pytest.raises(OSError, match="No space"):
            for number in count():
                (tmp_path / f"filler-{number}").write_bytes(bytes(4096))
        for manifest in (run_manifest(retries=7), sweep_manifest()):
            with pytest.raises(StoreError, match=r"No space left on device\. Nothing is lost"):
                store.apply(manifest)
        assert (Store(store.profile).get(*RUN), files_in(store.records.folder)) == (before, kept)
        store.delete(FineTuneRun, "default", "spare")
        store.apply(run_manifest(retries=7))
        assert [found["spec"]["retries"] for found in store.all(FineTuneRun)] == [7]
    finally:
        subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_text(file.read_text()[:40]),
        lambda file: file.write_bytes(b"\xff\0"),
        lambda file: file.write_text("[]"),
        lambda file: file.write_text('{"format": 1, "object": {"metadata": 3}}'),
        lambda file: file.write_text(file.read_text().replace('"format": 1', '"format": 2')),
        lambda file: (file.parent / "current/stray").touch(),
        lambda file: (file.parent / "current" / file.stem).unlink() or (file.parent / "current/9-lost").touch(),
        Path.unlink,
    ],
)
def test_a_damaged_object_holds_up_no_other_and_is_never_written_over(store, damage):
    for name in ("run", "whole"):
        store.apply(run_manifest(name))
    damage(version_file(store))
    store = Store(store.profile)
    assert [found["metadata"]["name"] for found in store.all(FineTuneRun)] == ["whole"]
    assert list(store.damaged) == [Key("default", "run")]
    with pytest.raises(DamagedError, match="delete the FineTuneRun run"):
        store.apply(run_manifest())
    store.delete(*RUN)
    store.apply(run_manifest())
    assert len(store.all(FineTuneRun)) == 2 and not store.damaged


def test_a_sweep_does_not_take_a_failing_disk_for_a_deleted_run(store, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    store.apply(sweep_manifest())
    asyncio.run(reconcile_sweep(Key("default", "sweep", "FineTuneSweep"), StoreApi(store), now()))
    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(StoreError, match="Input/output error"):
        asyncio.run(StoreApi(Store(store.profile)).all(FineTuneRun, "default", "sweep"))


@as_root
def test_two_users_share_a_root_and_a_namespace_but_no_name(tmp_path):
    def as_the_other():
        os.chroot(tmp_path)  # pytest keeps its folders from other users
        os.setuid(NOBODY)
        theirs = Store(a_standalone_profile("/lab", user="other"))
        theirs.apply(run_manifest("theirs"))
        with pytest.raises(InvalidObjectError, match="/lab/default/run belongs to"):
            theirs.apply(run_manifest())
        with pytest.raises(StoreError, match="belongs to another user"):
            Store(a_standalone_profile("/lab")).all(FineTuneRun)

    (root := tmp_path / "lab").mkdir()
    root.chmod(0o1777)
    tmp_path.chmod(0o755)
    (store := Store(a_standalone_profile(root))).apply(run_manifest())
    assert exit_code(fork(as_the_other)) == 0
    assert list(store.everything()) == [Key("default", "run")]
    assert (root / "default/theirs").stat().st_uid == NOBODY
