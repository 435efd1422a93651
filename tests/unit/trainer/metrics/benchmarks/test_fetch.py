import json
import os
import shutil
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import lm_eval.tasks
import pytest
from huggingface_hub import constants

from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.offline import offline_variables
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.metrics import benchmarks
from slurmtune_trainer.metrics.benchmarks import definitions
from support.benchmark_tasks import ANSWER, CHOICE, metrics, question_rows, write_group, write_task
from support.engines import tiny_model
from support.hub import hub_handler, pointing_at, serving
from support.tiny import make_tokenizer, write_jsonl


@pytest.fixture(scope="module", autouse=True)
def few_built_in_tasks(tmp_path_factory):
    """Reading all of lm-eval's takes many seconds."""
    folder = tmp_path_factory.mktemp("built-in")
    for name in ("gsm8k", "humaneval"):
        shutil.copytree(Path(lm_eval.tasks.__file__).with_name(name), folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(definitions, "_BUILT_IN", folder)
        yield


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def fetch(cache):
    return lambda source, task="trips", **fields: benchmarks.fetch(
        Benchmark(task=task, source=source and str(source), **fields), cache, print
    )


@pytest.fixture(scope="module")
def run():
    tokenizer = make_tokenizer()
    engine = Engine(tiny_model("llama", adapter=False, vocab_size=len(tokenizer)).eval())
    return lambda benchmark, key, cache: benchmarks.run(benchmark, key, cache, engine, tokenizer, {}, lambda: None)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its stand-in for gsm8k has rows of that form."""
    rows = [{"question": f"What is {n} and {n}?", "answer": f"Twice {n}.\n#### {2 * n}"} for n in range(6)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    splits = [{"split": name, "path": f"{name}.jsonl"} for name in ("train", "test")]
    card = f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': splits}])}\n---\n".encode()
    files = {"README.md": card, "train.jsonl": lines, "test.jsonl": lines}
    with pointing_at(hub_handler(repositories := {"openai/gsm8k": files}, {})):
        settings = {
            "HF_ENDPOINT": constants.ENDPOINT,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "DOWNLOADED_DATASETS_PATH": tmp_path / "datasets/downloads",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would ask other hosts
            "USE_PARQUET_EXPORT": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"datasets.config.{name}", value)
        yield repositories


@pytest.mark.slow
def test_a_task_from_the_hub_runs_from_its_snapshot_alone(hub, fetch, run, cache, tmp_path):
    benchmark = Benchmark(task="gsm8k", limit=1, numFewshot=1, metric="exact_match,flexible-extract")
    key = benchmarks.fetch(benchmark, cache, print)
    hub.clear()
    shutil.rmtree(tmp_path / "datasets")
    result = run(benchmark, key, cache)
    assert (result.metric, [*result.by_question]) == ("exact_match,flexible-extract", ["gsm8k/0"])
    with pytest.raises(InputError, match="The Hub has no dataset openai/gsm8k"):
        fetch(None, "gsm8k")


def test_the_key_follows_the_rows_the_definition_and_the_settings(tmp_path, fetch):
    file = write_task(tmp_path, marked_by="of_scores", **CHOICE, dataset_kwargs={"data_files": {"test": "trips.jsonl"}})
    keys = [fetch(file)]
    assert fetch(file) == keys[0]
    before = (data := tmp_path / "trips.jsonl").stat()
    data.write_text(data.read_text().replace("Oslo", "Bern"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    keys.append(fetch(file))
    for edited in (file, tmp_path / "marks.py"):
        edited.write_text(edited.read_text() + "# edited\n")
        keys.append(fetch(file))
    keys += [fetch(file, numFewshot=1), fetch(file, applyChatTemplate=True)]
    assert len(set(keys)) == len(keys)


def test_rows_are_pinned_and_a_changed_definition_or_snapshot_is_noticed(tmp_path, fetch, run, cache):
    (folder := tmp_path / "mine").mkdir()
    write_task(tmp_path, "base", tag="travel", **CHOICE)
    (folder / "trips.yaml").write_text("include: ../base.yaml\ntask: trips\n")
    benchmark, key = Benchmark(task="travel", source=str(folder)), fetch(folder, "travel")
    write_jsonl(tmp_path / "base.jsonl", question_rows(2))
    assert len(run(benchmark, key, cache).by_question) == 8

    next(cache.glob(f"benchmarks/{key}/*/test/*.arrow")).write_bytes(b"")
    assert not benchmarks.is_fetched(key, cache)
    write_jsonl(tmp_path / "base.jsonl", question_rows())
    assert fetch(folder, "travel") == key and benchmarks.is_fetched(key, cache)

    write_task(tmp_path, "base", tag="travel", **CHOICE, description="Think first.")
    with pytest.raises(StageError) as raised:
        run(benchmark, key, cache)
    assert raised.value.code == Exit.FILES_MISSING


PRIVATE = [row | {"question": ["private"]} for row in question_rows(2)]
MISTAKES = {
    "names no task trips": ({"task": "tours"}, {}, "defines no task trips, but tours"),
    "no file": ({"dataset_kwargs": {"data_files": "gone.jsonl"}}, {}, "out of reach.*gone.jsonl"),
    "another format": ({"dataset_path": "parquet"}, {}, "do not read as parquet"),
    "no split": ({"dataset_kwargs": {"data_files": "trips.jsonl"}}, {}, "no split test, but train"),
    "no column": ({"doc_to_text": "{{query}}"}, {}, "'query' is undefined"),
    "a field's name": ({"doc_to_txt": "question"}, {}, "doc_to_txt"),
    "a cell": ({"rows": PRIVATE, "doc_to_text": "question"}, {}, "fails with AssertionError at"),
    "targets": (CHOICE | {"doc_to_target": "B"}, {}, "No doc_to_target of the task trips is a choice"),
    "code": ({"unsafe_code": True}, {}, "runs code that the model writes"),
    "sampling": ({"generation_kwargs": {"temperature": 0.7}}, {}, "do_sample=True"),
    "perplexity": ({"output_type": "loglikelihood_rolling"}, {}, "no mean of marks from 0 to 1.*word_perplexity"),
    "lower is better": (CHOICE | {"metric_list": metrics("acc", higher_is_better=False)}, {}, "no mean of marks"),
    "of the corpus": (ANSWER | {"metric_list": metrics("chrf", aggregation="chrf")}, {}, "no mean of marks.*chrf"),
    "metric": (CHOICE, {"metric": "f1"}, "Set metric to acc or acc_norm"),
    "no examples": ({"num_fewshot": 0}, {"numFewshot": 2}, "Remove numFewshot"),
    "too few rows": (CHOICE, {"numFewshot": 20}, "too few rows"),
}


@pytest.mark.parametrize(("config", "fields", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_a_task_is_found_and_leaves_nothing(tmp_path, fetch, cache, config, fields, message):
    with pytest.raises(InputError, match=message) as raised:
        fetch(write_task(tmp_path, **config), **fields)
    assert "private" not in str(raised.value) and not any((cache / "benchmarks").iterdir())


def test_a_benchmark_that_cannot_be_found_or_must_not_run(tmp_path, fetch):
    write_group(tmp_path, "coding", ["gsm8k", {"task": "humaneval", "num_fewshot": 1}])
    write_group(tmp_path, "circle", ["circle"])
    (tmp_path / "broken.yaml").write_text("task: broken\n  doc_to_text: [")
    for source, task, message in [
        (None, "gsm8", "no task or group gsm8. Did you mean gsm8k"),
        (None, "humaneval", "humaneval runs code"),
        (tmp_path / "coding.yaml", "coding", "coding runs code"),
        (tmp_path, "circle", "member of itself"),
        (tmp_path, "broken", "broken.yaml is not valid YAML at line 2"),
        (tmp_path / "gone", "trips", "gone does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            fetch(source, task)


def test_a_python_without_lm_eval_is_told_what_to_install(fetch, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match="benchmarks extra") as raised:
        fetch(None, "gsm8k")
    assert raised.value.reason == "PackageMissing"


def test_an_offline_job_asks_the_questions_that_were_fetched(cache, fetch, tmp_path, monkeypatch):
    rows = write_jsonl(tmp_path / "rows.jsonl", question_rows())
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        task = write_task(tmp_path, **CHOICE, dataset_kwargs={"data_files": {"test": f"{url}/{rows.name}"}})
        key = benchmarks.fetch(Benchmark(task="trips", source=str(task)), cache, print, for_offline=True)
    for name, value in offline_variables(str(cache)).items():
        monkeypatch.setenv(name, value)
    shutil.rmtree(cache / "benchmarks")
    assert fetch(task) == key
    next(cache.glob("fetched/*/test/*.arrow")).unlink()
    with pytest.raises(InputError, match="slurmtune fetch"):
        fetch(task)
