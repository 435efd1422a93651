"""Benchmarks beside lm-eval's HFLM, on a real model. The argument is a Parquet file of GSM8K's test rows."""

import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import lm_eval.tasks
import pyarrow.parquet
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from slurmtune_api.benchmarks import Benchmark
from slurmtune_trainer.metrics import benchmarks
from slurmtune_trainer.metrics.benchmarks import harness, scores
from slurmtune_trainer.metrics.benchmarks.engine_lm import EngineLM
from slurmtune_trainer.metrics.benchmarks.snapshot import Snapshot
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from support.benchmark_tasks import CHOICE, write_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = Path(lm_eval.tasks.__file__).with_name("gsm8k") / "gsm8k.yaml"


def write_tasks(folder, rows):
    """lm-eval's gsm8k, and a choice of four results for each question, with fixed examples as in MMLU."""
    generation = {"until": ["Question:"], "max_gen_toks": 96}
    question = {"doc_to_text": "Question: {{question}}\nAnswer:"}
    as_gsm8k = {"include": str(GSM8K), "dataset_name": None, "training_split": None, "generation_kwargs": generation}
    write_task(folder, "solve", rows=rows, **as_gsm8k, **question)
    draw, results = random.Random(0), [row["answer"].rpartition("#### ")[2] for row in rows]
    choices, as_mmlu = [], {"doc_to_choice": "options", "fewshot_config": {"sampler": "first_n"}}
    for row, result in zip(rows, results, strict=True):
        options = draw.sample([result, *draw.sample(sorted(set(results) - {result}), 3)], 4)
        choices.append({"question": row["question"], "options": options, "label": options.index(result)})
    write_task(folder, "choose", rows=choices, **CHOICE | as_mmlu, **question)
    return [
        Benchmark(task="solve", source=str(folder), limit=8, numFewshot=2, metric="exact_match,flexible-extract"),
        Benchmark(task="choose", source=str(folder), limit=16, numFewshot=2),
    ]


def measure(benchmark, snapshot, model):
    """CPU seconds, the model's outputs, and each question's mark."""
    contents, started = snapshot.contents(), time.process_time()
    with harness.session(benchmark, snapshot.folder.parents[1], lambda: None):
        results = harness.evaluate(benchmark, loaded := harness.load(benchmark, contents.definition, snapshot), model)
    outputs = [request.resps[0] for request in loaded.tasks[benchmark.task].instances]
    return time.process_time() - started, outputs, scores.result_of(benchmark, loaded, results, contents.metric)


def main(folder):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for benchmark in write_tasks(folder, pyarrow.parquet.read_table(sys.argv[1]).to_pylist()):
        snapshot = Snapshot.under(folder, benchmarks.fetch(benchmark, folder, print))
        theirs, expected, their_result = measure(benchmark, snapshot, HFLM(model, tokenizer=tokenizer, batch_size=8))
        with closing(evaluation_engine(model)) as engine:
            ours, found, result = measure(benchmark, snapshot, EngineLM(engine, tokenizer, None, lambda: None))
        pairs = list(zip(found, expected, strict=True))
        if benchmark.task == "solve":
            print(f"{sum(one == other for one, other in pairs)} of {len(pairs)} answers are equal")
        else:
            print(f"Log-probabilities differ by at most {max(abs(one[0] - other[0]) for one, other in pairs):.1e}")
        print(f"{benchmark.task}: {result.value:.3f}, equal marks: {result == their_result}")
        print(f"HFLM {theirs:.1f} s, slurmtune {ours:.1f} s, {theirs / ours:.1f} times as fast", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
