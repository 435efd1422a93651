"""Tasks for lm-eval over local files. Their rows are generated."""

import yaml

from support.tiny import CITIES, alpaca_rows, write_jsonl

# Marks that change with any change in the model's output, which right or wrong would hide for a random model.
MARKS = """
import math, zlib

def of_scores(row, results):
    total = sum((number + 1) * (logprob + is_greedy) for number, (logprob, is_greedy) in enumerate(results))
    return {"mark": math.exp(total / 1000)}

def of_text(row, results):
    return {"mark": math.exp(results[0] / 1000)}

def of_answer(row, results):
    return {"mark": zlib.crc32(results[0].encode()) / 2**32}
"""
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": "label"}
ANSWER = {"output_type": "generate_until", "generation_kwargs": {"until": ["e", "s "], "max_gen_toks": 12}}


def question_rows(count=8):
    return [
        {"question": row["input"], "answer": row["output"], "cities": CITIES[n % 3 :][:3], "label": n % 3}
        for n, row in enumerate(alpaca_rows(count))
    ]


def write_task(folder, name="trips", *, rows=None, marked_by=None, **config):
    """Returns its YAML file. `marked_by` is a function of MARKS."""
    write_jsonl(data := folder / f"{name}.jsonl", rows or question_rows())
    defaults = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "Backwards: {{question}}\nAnswer:",
        "doc_to_target": "answer",
    }
    function = ""
    if marked_by:
        (folder / "marks.py").write_text(MARKS)
        defaults["metric_list"] = metrics("mark")
        function = f"process_results: !function marks.{marked_by}\n"
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(defaults | config) + function)
    return file


def write_group(folder, name, members, **aggregation):
    config = {"group": name, "task": members} | ({"aggregate_metric_list": [aggregation]} if aggregation else {})
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return file


def metrics(*names, aggregation="mean", higher_is_better=True):
    return [{"metric": name, "aggregation": aggregation, "higher_is_better": higher_is_better} for name in names]
