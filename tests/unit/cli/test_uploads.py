"""What submit pushes, through a real shell and tar on this machine."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from slurmtune_api.recipe import Dataset
from slurmtune_cli.cluster.files import LocalFiles
from slurmtune_cli.cluster.push import push
from slurmtune_cli.cluster.uploads import with_paths_placed
from slurmtune_cli.manifest import ManifestError
from slurmtune_trainer.data.sources.dataset import examples_of
from support.objects import endpoint_manifest, run_manifest, sweep_manifest
from support.tiny import alpaca_rows, write_jsonl


@pytest.fixture
def here(tmp_path):
    folder = tmp_path / "my [project]"
    for name in ("data/more", "elsewhere", "model", "tasks"):
        (folder / name).mkdir(parents=True)
    rows = iter(alpaca_rows())
    for name in ("rows.jsonl", "data/a.jsonl", "data/more/b.jsonl", "data/.hidden.jsonl", "elsewhere/c.jsonl"):
        write_jsonl(folder / name, [next(rows), next(rows)])
    (folder / "data/linked").symlink_to("../elsewhere")
    (folder / "data/more/again.jsonl").symlink_to("../a.jsonl")
    (folder / "data/more/loop").symlink_to("..")
    files = {"grade.py": "import helper", "helper.py": "import json", "private.py": "", "chat.jinja": "messages"}
    for name, text in (
        files | dict.fromkeys(["model/config.json", "tasks/t.yaml", "tasks/t.jsonl", "t.yaml"], "{}")
    ).items():
        (folder / name).write_text(text)
    return folder


def pushed(document, here):
    site = SimpleNamespace(namespace_folder=str(here.with_name("cluster")))
    return with_paths_placed(document, here, lambda upload: push(upload, LocalFiles(), site).path)["spec"]


def beside(path):
    return sorted(one.name for one in Path(path).parent.iterdir())


@pytest.mark.parametrize("source", ["rows.jsonl", "./data", "data/", "data/*.jsonl", "data/**/*.jsonl", "d*/more/*"])
def test_the_cluster_reads_the_rows_that_this_machine_would(here, source):
    there = pushed(run_manifest(datasets=[{"source": source}]), here)["datasets"][0]["source"]
    far, near = ([example for _, example in examples_of(Dataset(source=path))] for path in (there, str(here / source)))
    assert "/cluster/.data/" in there and far and far == near


def test_every_relative_path_is_pushed_with_what_it_needs_and_no_other_source_changes(here):
    rows, kept = [{"source": "rows.jsonl"}], [{"source": one} for one in ("org/rows", "/a//b.jsonl", "s3://a/b.jsonl")]
    graders = [{"source": "grade.py"}, {"source": "def grade(sample, item):\n  return 1"}]
    evaluation = {"datasets": rows, "graders": graders, "benchmarks": [{"source": "tasks/t.yaml"}]}
    model = {"source": "./model", "adapter": "model", "tokenizer": "org/tokenizer", "chatTemplate": "chat.jinja"}
    spec = pushed(run_manifest(model=model, datasets=kept, data={"validation": rows}, evaluation=evaluation), here)
    assert (spec["datasets"], spec["evaluation"]["graders"][1]) == (kept, graders[1])
    assert spec["model"]["tokenizer"] == "org/tokenizer"
    assert spec["data"]["validation"] == spec["evaluation"]["datasets"]
    assert beside(spec["data"]["validation"][0]["source"]) == ["rows.jsonl"]
    assert beside(spec["evaluation"]["graders"][0]["source"]) == ["grade.py", "helper.py"]
    assert beside(spec["evaluation"]["benchmarks"][0]["source"]) == ["t.jsonl", "t.yaml"]
    assert beside(spec["model"]["chatTemplate"]) == ["chat.jinja"]
    assert beside(spec["model"]["source"]) == beside(spec["model"]["adapter"]) == ["model"]


def test_a_reward_is_pushed_as_a_grader_is(here):
    spec = pushed(run_manifest(rft={"rewards": [{"source": "grade.py"}]}), here)
    assert beside(spec["rft"]["rewards"][0]["source"]) == ["grade.py", "helper.py"]


def test_so_are_those_of_a_sweep_and_an_endpoint(here):
    values = {"datasets[0].source": ["rows.jsonl", "org/rows"], "data": [{"validation": [{"source": "data/a.jsonl"}]}]}
    parameters = [{"path": path, "values": own} for path, own in values.items()]
    spec = pushed(sweep_manifest(template={"model": {"source": "./model"}}, parameters=parameters), here)
    (rows, hub_id), (data,) = (parameter["values"] for parameter in spec["parameters"])
    assert (beside(rows), hub_id, beside(data["validation"][0]["source"])) == (["rows.jsonl"], "org/rows", ["a.jsonl"])
    assert spec["template"]["model"] == pushed(endpoint_manifest(model={"source": "./model"}), here)["model"]
    assert beside(spec["template"]["model"]["source"]) == ["model"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"data": {"validation": [{"source": "dev.jsonl"}]}}, "data.validation.source: .*dev.jsonl does not exist"),
        ({"datasets": [{"source": "data/*.csv"}]}, "matches no file"),
        ({"evaluation": {"benchmarks": [{"source": "t.yaml"}]}}, "a folder of its own"),
    ],
)
def test_a_path_that_cannot_be_pushed_is_named(here, spec, words):
    with pytest.raises(ManifestError, match=words):
        pushed(run_manifest(**spec), here)


def test_a_teachers_folders_are_pushed_also_as_a_sweeps_values(here):
    template = {"task": "distill", "distill": {"teacher": {"source": "org/model", "adapter": "./model"}}}
    parameters = [{"path": "distill.teacher.source", "values": ["./model", "org/large"]}]
    spec = pushed(sweep_manifest(template=template, parameters=parameters), here)
    assert spec["parameters"][0]["values"] == [
        adapter := spec["template"]["distill"]["teacher"]["adapter"],
        "org/large",
    ]
    assert "/cluster/.data/" in adapter
