"""What each release accepted and stored, as tests/frozen has it, is read whole by today's code."""

import hashlib
import json
import lzma
from copy import deepcopy
from datetime import UTC, datetime

import pytest
from ruamel.yaml import YAML

from localcluster.machine import JOB_USER, PROJECT
from slurmtune_api.comment import unpacked
from slurmtune_api.crd import definitions
from slurmtune_api.kinds import KINDS
from slurmtune_api.report import read_report
from slurmtune_cli.source import resolve_source
from slurmtune_operator.ports import Address
from slurmtune_operator.run.decide import decide
from slurmtune_operator.run.observe import live_job
from slurmtune_operator.slurm.protocol import SlurmJob
from slurmtune_operator.standalone.memory import Lease
from slurmtune_operator.standalone.profile import saved_profile
from slurmtune_operator.standalone.records import Records
from slurmtune_operator.standalone.store import Store
from slurmtune_operator.sweep import decide as sweeps
from support.archives import unpack
from support.schemas import narrowings, schema_of
from support.stages import Stages
from support.tiny import assert_same_weights

DIGESTS = {
    "0.1.0": "9b8ff4ca2feba3df",
    "0.1.0-verdicts": "7ccc6d3cc313c76c",
    "0.1.0-meshes": "2b0cc2ddc4a3fddc",
    "0.1.0-everyday": "189bed71d7213498",
    "0.2.0": "09b2a14534cc48ef",
}
SINCE_0_2 = list(DIGESTS)[4:]
NOW = datetime.now(UTC)


@pytest.fixture(params=DIGESTS)
def frozen(request):
    return PROJECT / "tests/frozen" / request.param


def snapshots(frozen):
    return {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in frozen.glob("stored/*")}


def holds(read, stored):
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def test_no_fixture_has_been_edited(frozen):
    content = b"".join(path.read_bytes() for path in sorted(frozen.rglob("*")) if path.is_file())
    assert hashlib.sha256(content).hexdigest()[:16] == DIGESTS[frozen.name], "add a new set with `make freeze`"


def test_no_crd_has_lost_or_narrowed_a_field(frozen):
    for name, old in json.loads(lzma.decompress((frozen / "crds.json.xz").read_bytes())).items():
        new = definitions()[name]
        assert holds(new["spec"]["names"], old["spec"]["names"]) and new["spec"]["scope"] == old["spec"]["scope"]
        assert list(narrowings(schema_of(old), schema_of(new), name)) == []


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("retries", {"maximum": 99}),
        ("retries", {"minimum": 1}),
        ("retries", {"type": "string"}),
        ("task", {"enum": ["sft"]}),
        ("profile", {"pattern": "^a$"}),
        ("datasets", {"items": {"type": "object"}}),
        ("lora", {"required": ["rank"]}),
        ("lora", {"x-kubernetes-validations": [{"rule": "self.rank < 9"}]}),
    ],
)
def test_a_planted_narrowing_is_caught(field, change):
    narrow = deepcopy(wide := schema_of(definitions()["finetuneruns.yaml"]))
    narrow["properties"]["spec"]["properties"][field] |= change
    assert next(narrowings(wide, narrow)).startswith(f".spec.{field}")


def test_manifests_of_every_kind_are_valid(frozen):
    documents = [document for path in frozen.glob("manifests/*") for document in YAML(typ="safe").load_all(path)]
    for document in documents:
        for dataset in document["spec"].get("datasets", []):
            dataset["source"] = resolve_source(dataset["source"], frozen)
        assert holds(KINDS[document["kind"]].model_validate(document, extra="forbid").wire(), document)
    assert {document["kind"] for document in documents} >= {"FineTuneRun", "FineTuneSweep", "FineTuneEndpoint"}


def test_reports_are_read_whole(frozen):
    comments = (frozen / "reports.txt").read_text().splitlines()
    assert any(comment.startswith("z:") for comment in comments)
    for comment in comments:
        assert holds(read_report(comment).wire(), json.loads(unpacked(comment)))


def test_stored_resources_are_read_whole_and_nothing_is_submitted_or_stopped(frozen):
    for documents in snapshots(frozen).values():
        stored = [KINDS[document["kind"]].model_validate(document) for document in documents]
        runs = {one.metadata.name: one for one in stored if one.kind == "FineTuneRun"}
        (profile,) = [one for one in stored if one.kind == "SlurmProfile"]
        for subject, document in zip(stored, documents, strict=True):
            assert holds(subject.wire(), {part: document[part] for part in ("spec", "status")})
            if subject.kind == "FineTuneSweep":
                decision = sweeps.decide(subject, [run for run in runs.values() if run.metadata.labels], (), NOW)
                assert (decision.writes, decision.deletions, decision.status.best) == ([], [], subject.status.best)
            elif subject is not profile:
                assert_left_alone(subject, profile, runs)


def assert_left_alone(subject, profile, runs):
    job = live_job(subject.status)
    seen = job and SlurmJob(job.id, job.name, job.user, job.state, job.submit_time, time_limit_minutes=60)
    named = {name: run for name, run in runs.items() if name in getattr(subject.spec, "runs", [])}
    decision = decide(subject, profile, seen, NOW, named, Address("127.0.0.1", 18000) if named else None)
    assert (decision.action, decision.status.state) == (None, subject.status.state)
    assert decision.status.work == subject.status.work


@pytest.fixture
def unpacked_run(frozen, tmp_path):
    """On other storage, so that the fingerprint has to be worked out again."""
    unpack(frozen / "storage.tar.xz", tmp_path)

    def stages_of(name):
        (run,) = [
            KINDS[one["kind"]].model_validate(one)
            for one in snapshots(frozen)["swept"]
            if one["metadata"]["name"] == name
        ]
        folders = {"directory": f"runs/default/{name}", "scratch": f"scratch/default/{name}", "cache": "runs/.cache-*"}
        (root := tmp_path / name).mkdir()
        for link, pattern in folders.items():
            (root / link).symlink_to(next(tmp_path.glob(pattern), tmp_path))
        recipe = {part: getattr(run.spec, part).choices() for part in ("training", "lora", "rft", "distill")}
        if run.spec.distill.teacher:
            recipe["distill"]["teacher"] = {"source": str(tmp_path / "teacher")}
        inputs = tmp_path / "model", tmp_path / "alpaca.jsonl"
        return run, Stages(root, *inputs, {"evaluation": run.spec.scoring}, task=run.spec.task, **recipe)

    return stages_of


@pytest.mark.parametrize(
    ("frozen", "whole", "half"),
    [*((name, "finished", "halfway") for name in DIGESTS), *((name, "rewarded", "sampling") for name in SINCE_0_2)],
    indirect=["frozen"],
)
def test_a_finished_run_is_found_done_and_a_checkpoint_resumes_to_the_same_weights(unpacked_run, whole, half):
    (run, finished), (stopped, halfway) = unpacked_run(whole), unpacked_run(half)
    report = finished.run("prepare")
    assert (report.next, report.fingerprint, report.scores) == ("done", run.status.fingerprint, run.status.scores)
    assert halfway.run("prepare").fingerprint == stopped.status.fingerprint
    assert halfway.run("train").usage.first_step == stopped.status.work.checkpoint_step > 0
    assert_same_weights(halfway.result, finished.result, exactly=False)


@pytest.mark.parametrize("frozen", list(DIGESTS)[1:], indirect=True)  # 0.1.0 made no predictions
def test_predictions_are_found_done(unpacked_run):
    run, stages = unpacked_run("predicted")
    report = stages.run("prepare")
    assert (report.next, report.fingerprint, report.files) == ("done", run.status.fingerprint, ["predictions.jsonl"])


@pytest.mark.parametrize("frozen", SINCE_0_2, indirect=True)
def test_a_distilled_student_is_found_done(unpacked_run):
    run, stages = unpacked_run("distilled")
    report = stages.run("prepare")
    assert (report.next, report.fingerprint, report.scores) == ("done", run.status.fingerprint, run.status.scores)


@pytest.mark.parametrize("frozen", SINCE_0_2, indirect=True)
def test_a_login_nodes_store_is_read_whole(frozen, tmp_path):
    unpack(frozen / "store.tar.xz", tmp_path)
    (folder := tmp_path / f".slurmtune-{JOB_USER}").chmod(0o700)
    profile = saved_profile(Records(folder))
    profile.spec.storage.root = str(tmp_path)
    store = Store(profile)
    found = store.everything()
    states = {key.name: document["status"]["state"] for key, document in found.items()}
    assert states.items() >= {"kept": "Succeeded", "sweep": "Suspended"}.items() and not store.damaged
    for key, document in found.items():
        read = KINDS[key.kind].model_validate(document)
        assert holds(read.wire(), {part: document[part] for part in ("spec", "status")})
        assert key.name != "kept" or store.events(read)
    assert store.secret("default", "mine", "token") == b"not a secret"
    assert Lease(store).memory.passed_at
