"""Runs made here through `import slurmtune`, and what chat and compare make of them."""

import asyncio
import io
import json
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import slurmtune as api
from slurmtune_api.run import FineTuneRun, RunSpec
from slurmtune_api.text import escape_controls
from slurmtune_cli import references
from slurmtune_cli.chatting.conversation import Conversation
from slurmtune_cli.chatting.terminal import converse
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.cluster.results import Result
from slurmtune_trainer.metrics import paired
from support.commands import slurmtune
from support.objects import run_manifest, sweep_manifest
from support.tiny import CITIES, make_model, write_jsonl, xlam_rows

pytestmark = pytest.mark.slow
ROWS = [{"text": f"Trip {number} to {CITIES[number % 2]}", "label": CITIES[number % 2]} for number in range(28)]
TEMPLATE = {"system": "Name the city.", "prompt": "{text}", "completion": "{label}"}
SHORT = {"name": "short", "type": "regex", "pattern": "^.{1,5}$"}


class Runs:
    def __init__(self, folder, model):
        self.folder, self.root, self._model = folder, folder / "runs", model

    def source(self, name, rows):
        return [{"source": write_jsonl(self.folder / f"{name}.jsonl", rows), "template": TEMPLATE}]

    def spec(self, steps=1, scored=ROWS[16:], graders=(SHORT,), **changes):
        return {
            "model": {"source": self._model},
            "datasets": self.source("train", ROWS[:16]),
            "data": {"holdoutRows": 0},
            "lora": {"targets": ["v_proj", "down_proj", "up_proj", "lm_head"]},
            "training": {"maxSteps": steps, "batchSize": 4, "learningRate": 1e-2 if steps > 1 else 1e-7},
            "evaluation": {"datasets": self.source("scored", scored), "graders": graders, "maxNewTokens": 6},
        } | changes

    def run(self, name, **changes):
        return api.run(self.spec(**changes), name=name, root=self.root, progress=False)

    def cli(self, *arguments):
        return slurmtune(*arguments, "--root", self.root)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    runs = Runs(tmp_path_factory.mktemp("here"), model)

    async def in_a_notebook():
        return runs.run("good", steps=40, checkpoint={"snapshots": 20})

    handler = signal.getsignal(signal.SIGINT)
    runs.good = asyncio.run(in_a_notebook())
    with ThreadPoolExecutor(1) as pool:
        runs.poor = pool.submit(runs.run, "poor").result()
    assert signal.getsignal(signal.SIGINT) == handler
    return runs


@pytest.fixture(autouse=True)
def _no_cluster(tmp_path, monkeypatch):
    for program in ("sh", "tar", "find"):
        (tmp_path / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path))


def answers_of(status):
    return [json.loads(line) for line in Path(status.answers_path).read_text().splitlines()]


def test_compare_gives_the_paired_verdict_on_the_stored_answers(runs):
    found = runs.cli("compare", "poor", "good", "-o", "json").json
    poor, good = ([line["tuned"]["right"] for line in answers_of(status)] for status in (runs.poor, runs.good))
    exact, expected = found["metrics"]["exactMatch"], paired.of_verdicts(poor, good)
    assert (exact["verdict"], exact["interval"]) == ("better", pytest.approx(expected.interval, abs=1e-4))
    assert {name: one["b"] for name, one in found["metrics"].items()} == runs.good.scores.tuned.measured()
    assert (found["onlyARight"], found["onlyBRight"]) == (0, sum(good))
    assert found["settings"]["training.maxSteps"] == [1, 40]
    shown = runs.cli("compare", "good", runs.root / "default/poor", "--show", 1).out
    assert "A is better" in shown and "B, wrong: " in shown


def test_compare_pairs_rows_in_any_order_and_names_what_it_leaves_out(runs):
    first = runs.run("other", scored=[*ROWS[:19:-1], ROWS[0]], graders=[SHORT | {"pattern": "."}])
    found = runs.cli("compare", "other", "good", "-o", "json").json
    right = {line["asked"]: line["tuned"]["right"] for line in answers_of(runs.good)}
    assert (found["prompts"], found["onlyBRight"]) == (8, sum(right[row["text"]] for row in ROWS[20:]))
    assert not {"short", "loss", "accuracy"} & found["metrics"].keys()
    notes = " ".join(found["notes"])
    assert all(words in notes for words in ("Only the 8", "Loss and token", "Left out: short", "with a training row"))

    assert runs.run("other", scored=ROWS[:4]).fingerprint == first.fingerprint
    done = runs.cli("compare", f"other@{first.fingerprint[:4]}", "good")
    assert (done.code, "scored on different rows" in done.err) == (2, True)


def test_two_students_are_compared_by_their_distance_only_to_one_teacher(runs):
    def student(name, teacher, steps=1):
        distill = {"teacher": {"fromRun": teacher}, "onPolicy": False}
        return runs.run(name, steps=steps, graders=[], task="distill", distill=distill).scores.tuned.teacher_kl

    distances = student("idle", "good"), student("eager", "good", steps=4)
    found = runs.cli("compare", "idle", "eager", "-o", "json").json["metrics"]["teacher.kl"]
    assert (found["a"], found["b"], found["verdict"]) == (*distances, "better")
    found = runs.cli("compare", "eager", "good", "-o", "json").json
    assert "teacher.kl" not in found["metrics"] and "teacher.kl is left out" in " ".join(found["notes"])


@pytest.mark.extended
def test_another_model_is_compared_by_its_answers_alone(runs):
    other = make_model(runs.folder / "llama3", template="llama3", eos="<|eot_id|>")
    runs.run("llama", model={"source": other}, method="full", lora=None, steps=20)
    found = runs.cli("compare", "llama", "good", "-o", "json").json
    assert (found["prompts"], set(found["metrics"])) == (12, {"short", "exactMatch", "macroF1"})
    scored = answers_of(runs.run("llama", model={"source": other}, method="full", lora=None, steps=20))[0]
    assert runs.cli("chat", "llama", scored["asked"], "--max-new-tokens", 6).out == f"{scored['tuned']['answer']}\n"


def test_chat_answers_as_the_run_was_scored(runs, monkeypatch):
    first, second = answers_of(runs.good)[:2]
    done = runs.cli("chat", "good", first["asked"])
    assert (done.code, done.out) == (0, f"{first['tuned']['answer']}\n") and TEMPLATE["system"] in done.err
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{second['asked']}\n"))
    reply = runs.cli("chat", "good", "--step", 20, "-o", "json").json
    assert (reply["content"] in CITIES, reply["finishReason"]) == (True, "stop")
    assert "cut off" in runs.cli("chat", "poor", "--max-new-tokens", 2, "Hello").err


def test_chat_fetches_the_base_of_a_run_with_new_tokens_and_sees_a_change_to_it(runs, model, monkeypatch):
    base = shutil.copytree(model, runs.folder / "base")
    status = runs.run("tokens", model={"source": base, "addTokens": ["<trip>"]}, lora=None)
    far = Result("tokens", Files("a shell", []), str(Path(status.adapter_path).parent))
    monkeypatch.setattr(references, "local_result", lambda *_: far)
    scored = answers_of(status)[0]
    done = runs.cli("chat", "tokens", scored["asked"], "--max-new-tokens", 6)
    assert (done.code, done.out.strip()) == (0, escape_controls(scored["tuned"]["answer"]).strip()), done.err
    with (base / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    assert f"{base} has changed" in runs.cli("chat", "tokens", "Hi").err


@pytest.mark.extended
def test_chat_offers_the_tools_of_the_rows_and_a_pretrained_model_goes_on_with_text(runs, texts):
    calls = [{"source": write_jsonl(runs.folder / "calls.jsonl", xlam_rows(3))}]
    runs.run("tools", steps=150, datasets=calls, evaluation={"datasets": calls})
    assert runs.cli("chat", "tools", xlam_rows()[0]["query"]).out == 'forecast({"city": "Oslo", "days": 0})\n'
    runs.run("text", task="pretrain", datasets=[{"source": texts}], data={"maxLength": 16}, evaluation=None, lora=None)
    done = runs.cli("chat", "text", "Trip 1", "--max-new-tokens", 3)
    assert done.out.strip() and "goes on with your text" in done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["good", " "], "the message is empty"),
        (["good", "Hi", "--step", 7], "no snapshot of step 7. It has 20"),
        (["good@zz", "Hi"], "no result @zz. It has good@"),
        (["./tests", "Hi"], "not the folder of a run"),
        (["good", "Hi", "--tools", "README.md"], "must hold a JSON list of tools"),
        (["good", "Trip " * 5000], "the model takes 1 to"),
    ],
)
def test_chat_says_what_is_wrong(runs, arguments, words):
    done = runs.cli("chat", *arguments)
    assert (done.code, done.out) == (2, "") and words in done.err


def test_a_conversation_remembers_whole_answers_until_it_is_cleared(monkeypatch, capsys):
    asked = []

    def answer(request, on_chunk):
        asked.append([message["content"] for message in request["messages"]])
        on_chunk({"choices": [{"delta": {"content": "\x1b[2J"}}]})
        if asked[-1][-1] == "stop":
            raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", io.StringIO("one\nstop\n\ntwo\n/clear\nthree\n"))
    converse(Conversation(answer, {}, "Be brief."), None)
    assert asked[2:] == [["Be brief.", "one", "\x1b[2J", "two"], ["Be brief.", "three"]]
    assert "\x1b" not in capsys.readouterr().out


def test_python_takes_a_file_a_manifest_or_a_spec(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    spec = json.loads(json.dumps(runs.spec(), default=str))
    (runs.folder / "run.yaml").write_text(json.dumps(run_manifest(**spec)))
    relative = spec | {"datasets": [{"source": Path("train.jsonl"), "template": TEMPLATE}]}
    given = ["run.yaml", FineTuneRun.model_validate(run_manifest(**spec)), RunSpec.model_validate(spec), relative]
    first, *others = (api.plan(one, name="run", show=1) for one in given)
    assert (first.data.train_rows, "⟦" in first.rows[0], others) == (16, True, [first] * 3)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"model": {"source": "org/model"}}, "needs the name"),
        (run_manifest(training={"learning_rate": 1}), "learningRate"),
        (run_manifest(training={"learningRate": float("nan")}), "JSON lacks"),
        (sweep_manifest(), "use submit"),
        ("missing.yaml", "cannot read missing.yaml"),
        ([], "not a list"),
    ],
)
def test_python_raises_for_a_wrong_manifest(manifest, words):
    with pytest.raises(api.InputError, match=words):
        api.run(manifest)


def test_python_raises_for_wrong_data_a_failed_gate_and_a_missing_cluster(runs):
    with pytest.raises(api.InputError) as wrong:
        runs.run("wrong", datasets=[{"source": "/nowhere.jsonl"}])
    gated = runs.spec()["evaluation"] | {"gate": [{"metric": "exactMatch", "min": 0.9}]}
    with pytest.raises(api.RunError, match="The gate failed") as failed:
        runs.run("gated", evaluation=gated)
    assert (wrong.value.reason, failed.value.reason) == ("DatasetNotFound", "GateFailed")
    assert Path(pickle.loads(pickle.dumps(failed.value)).status.adapter_path).is_dir()
    assert f"Name one of gated@{failed.value.status.fingerprint}" in runs.cli("chat", "gated", "Hi").err
    with pytest.raises(api.ClusterError, match="needs kubectl"):
        api.get("good")
