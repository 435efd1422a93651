"""lm-eval's own `simple_evaluate` and `HFLM` are the oracle."""

from contextlib import closing
from statistics import fmean

import pytest
import torch
from lm_eval import evaluator
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers.processors import TemplateProcessing

from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.metrics import benchmarks
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from support.benchmark_tasks import ANSWER, CHOICE, metrics, question_rows, write_group, write_task
from support.engines import tiny_model
from support.tiny import make_tokenizer

POSITIONS = 64  # fewer than some prompts with examples have, and than the texts


@pytest.fixture(scope="module")
def tokenizer():
    """It adds a start token, which its template writes too."""
    tokenizer = make_tokenizer()
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=start)
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_task(folder, "words", marked_by="of_scores", **CHOICE)
    write_task(folder, "letters", marked_by="of_scores", **CHOICE | {"doc_to_choice": [*"abc"], "target_delimiter": ""})
    write_task(folder, "cloze", marked_by="of_scores", output_type="loglikelihood", doc_to_target=" {{answer}}")
    text = {"doc_to_text": "", "doc_to_target": "{{question * 9}}", "num_fewshot": 0}
    write_task(folder, "text", marked_by="of_text", output_type="loglikelihood_rolling", **text)
    write_task(folder, "answers", marked_by="of_answer", **ANSWER)
    write_group(folder, "all", ["words", "letters", "cloze", "text", "answers"], metric="mark")
    return folder


def model_for(tokenizer, family="llama", adapter=False):
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": POSITIONS}
    return tiny_model(family, adapter=adapter, **sizes).eval()


@pytest.fixture
def oracle(tokenizer, monkeypatch):
    monkeypatch.setattr(evaluator, "add_env_info", lambda _: None)  # it runs pip, for seconds

    def evaluate(benchmark, model):
        return evaluator.simple_evaluate(
            HFLM(model, tokenizer=tokenizer, backend="causal"),
            tasks=[benchmark.task],
            task_manager=TaskManager(include_path=benchmark.source, include_defaults=False),
            bootstrap_iters=0,
            **benchmark.model_dump(by_alias=False, include={"limit", "num_fewshot", "apply_chat_template"}),
        )

    return evaluate


@pytest.fixture(scope="module")
def ours(tokenizer, tmp_path_factory):
    cache, keys = tmp_path_factory.mktemp("cache"), {}

    def run(benchmark, model, engine_for=evaluation_engine):
        if (name := benchmark.model_dump_json()) not in keys:
            keys[name] = benchmarks.fetch(benchmark, cache, print)
        with closing(engine_for(model)) as engine:
            return benchmarks.run(benchmark, keys[name], cache, engine, tokenizer, {}, lambda: None)

    return run


def marks_in(results, metric, filter_name="none"):
    samples = ((task, one) for task, of_task in results["samples"].items() for one in of_task)
    return {f"{task}/{one['doc_id']}": one[metric] for task, one in samples if one["filter"] == filter_name}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter", "engine_for", "settings"),
    [
        ("llama", False, evaluation_engine, {"numFewshot": 1}),
        ("llama", True, evaluation_engine, {"numFewshot": 1}),
        ("mistral", True, Engine, {"numFewshot": 1}),
        ("gemma3", True, evaluation_engine, {"numFewshot": 1, "applyChatTemplate": True, "limit": 4}),
        ("qwen3_5_text", True, evaluation_engine, {"numFewshot": 1, "limit": 4}),
    ],
    ids=["base", "adapter", "no optimizations", "chat", "hybrid"],
)
def test_each_question_of_each_request_type(folder, tokenizer, ours, oracle, family, adapter, engine_for, settings):
    benchmark, model = Benchmark(task="all", source=str(folder), **settings), model_for(tokenizer, family, adapter)
    expected, found = oracle(benchmark, model), ours(benchmark, model, engine_for)
    assert found.by_question == pytest.approx(marks_in(expected, "mark"), rel=1e-5)
    assert found.value == pytest.approx(expected["results"]["all"]["mark,none"], rel=1e-5)
    assert len(set(found.by_question.values())) > 0.8 * len(found.by_question)


def test_a_group_that_weighs_its_tasks_equally(tmp_path, tokenizer, ours, oracle):
    for name, count in (("few", 3), ("many", 9)):
        write_task(tmp_path, name, rows=question_rows(count), **CHOICE, metric_list=metrics("acc", "acc_norm"))
    write_group(tmp_path, "both", ["few", "many"], metric="acc_norm", weight_by_size=False)
    benchmark, model = Benchmark(task="both", source=str(tmp_path)), model_for(tokenizer)
    expected, found = oracle(benchmark, model), ours(benchmark, model)
    marks = marks_in(expected, "acc_norm")
    assert (found.metric, found.value) == ("acc_norm", pytest.approx(expected["results"]["both"]["acc_norm,none"]))
    assert {name: bool(mark) for name, mark in found.by_question.items()} == marks
    assert found.value == pytest.approx(fmean(found.by_question.values())) != fmean(marks.values())


def test_choices_that_a_task_shuffles_are_marked_in_the_order_that_was_asked(tmp_path, tokenizer, ours):
    (tmp_path / "shuffle.py").write_text(
        "import random\n"
        "def shuffled(row):\n"
        "    cities = random.sample(row['cities'], 3)\n"
        "    return {'cities': cities, 'label': cities.index(row['cities'][row['label']])}\n"
        "def rows(dataset):\n"
        "    return dataset.map(shuffled)\n"
    )
    write_task(tmp_path, "plain", rows=question_rows(20), **CHOICE)
    (tmp_path / "mixed.yaml").write_text("include: plain.yaml\ntask: mixed\nprocess_docs: !function shuffle.rows\n")
    plain, mixed = (
        ours(Benchmark(task=name, source=str(tmp_path)), model_for(tokenizer)) for name in ("plain", "mixed")
    )
    assert [*mixed.by_question.values()] == [*plain.by_question.values()] and 0 < plain.value < 1


def test_a_model_that_diverged_gets_no_score(folder, tokenizer, ours):
    model = model_for(tokenizer)
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    with pytest.raises(StageError) as raised:
        ours(Benchmark(task="words", source=str(folder)), model, Engine)
    assert raised.value.code == Exit.LOSS_NOT_FINITE
