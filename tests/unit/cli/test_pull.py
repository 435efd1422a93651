"""What pull brings, through a real shell and tar on this machine."""

import json
from types import SimpleNamespace

import pytest

from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.files import LocalFiles
from support.commands import slurmtune
from support.objects import a_run

FILES = {
    "adapter/weights": "learned",
    "answers.jsonl": "answered",
    "skipped.jsonl": "skipped",
    "predicted/predictions.jsonl": "predicted",
    "predicted/details.jsonl": "",
    "predicted/predictions.json": json.dumps({"sizes": {"predictions.jsonl": 9}, "capped": 0}),
}
TRAINED = {"adapter_path": "adapter", "answers_path": "answers.jsonl"}
SCORED, PREDICTED = {"answers_path": "answers.jsonl"}, {"predictions_path": "predicted/predictions.jsonl"}


@pytest.fixture
def pull(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "a run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a run" / name).write_text(text)

    def pull(paths, *flags):
        run = a_run(task="sft" if "adapter_path" in paths else "evaluate")
        paths = {field: str(tmp_path / "a run" / name) for field, name in paths.items()}
        run.status = run.status.model_copy(update={"state": "Succeeded"} | paths)
        cluster = SimpleNamespace(run=lambda _: run, files_of=lambda _: LocalFiles())
        monkeypatch.setattr(connection, "connect", lambda _: cluster)
        done = slurmtune("pull", "run", "--to", tmp_path / "to", *flags)
        return done, {path.name: path.read_text() for path in tmp_path.glob("to/*")}

    return pull


ANSWERS = {"answers.jsonl": "answered", "skipped.jsonl": "skipped"}
PREDICTIONS = {"predictions.jsonl": "predicted", "details.jsonl": ""}


@pytest.mark.parametrize(
    ("paths", "flags", "expected"),
    [
        (TRAINED, [], {"weights": "learned"} | ANSWERS),
        (TRAINED, ["--answers"], ANSWERS),
        (TRAINED, ["--no-answers"], {"weights": "learned"}),
        ({"adapter_path": "adapter"}, [], {"weights": "learned"}),
        (SCORED, [], ANSWERS),
        (PREDICTED, [], PREDICTIONS),
        (PREDICTED, ["--predictions"], PREDICTIONS),
    ],
)
def test_it_brings_what_the_run_made(pull, paths, flags, expected):
    done, files = pull(paths, *flags)
    assert (done.code, done.err, files) == (0, "", expected)


@pytest.mark.parametrize(
    ("paths", "flags", "words"),
    [
        ({"adapter_path": "adapter"}, ["--answers"], "stored no answers"),
        (TRAINED, ["--model"], "Set output.merge"),
        (TRAINED, ["--model", "--answers"], "fetches no model"),
        (PREDICTED, ["--model"], "trains none"),
        (PREDICTED, ["--no-answers"], "trains none"),
        ({"predictions_path": "predictions.jsonl"}, [], "predictions.jsonl is missing"),
    ],
)
def test_it_says_why_there_is_nothing_to_bring(pull, paths, flags, words):
    done, files = pull(paths, *flags)
    assert done.code and words in done.err and not files


def test_predictions_that_are_cut_short_are_refused(pull, tmp_path):
    (tmp_path / "a run/predicted/predictions.jsonl").write_text("pre")
    done, files = pull(PREDICTED)
    assert done.code and "has 3 bytes in place of 9" in done.err and not files


def test_lost_answers_do_not_keep_the_adapter_back(pull, tmp_path):
    (tmp_path / "a run/answers.jsonl").unlink()
    done, files = pull(TRAINED)
    assert (done.code, files, "answers.jsonl is missing" in done.err) == (0, {"weights": "learned"}, True)
