"""The models and rows of the speed benchmarks."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.tiny import CITIES, SIZES, make_tokenizer, write_jsonl

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EIGHT_BILLION = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SHAPES = {
    "Llama-3.1-8B": (
        "llama",
        _EIGHT_BILLION,
        {"num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 128256},
    ),
    "Qwen3-8B": ("qwen3", _EIGHT_BILLION, {"num_hidden_layers": 36, "intermediate_size": 12288, "vocab_size": 151936}),
    "tiny": ("qwen3", SIZES, {"vocab_size": 512}),
}


class Work(NamedTuple):
    name: str
    model: str
    rows: Path


def config_of(shape):
    kind, common, own = SHAPES[shape]
    return AutoConfig.for_model(kind, **common | own, max_position_embeddings=8192)


def checked_out(commit, folder):
    """Puts that commit's source in the folder, and returns the environment of a process that imports it."""
    parts, root = ["trainer", "crds", "tests"], Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", commit, *parts], cwd=root)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return os.environ | {"PYTHONPATH": ":".join(f"{folder}/{part}" for part in parts)}


def random_model(folder, shape):
    """With a small tokenizer of its own, so that nothing is downloaded."""
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


def generated_rows(file, count=512):
    """Of xLAM's lengths for such a tokenizer: a short common start, a long prompt, and a fifth of it all trained."""
    draw = random.Random(0)

    def words(median):
        return " ".join(draw.choices(CITIES, k=round(min(draw.lognormvariate(0, 0.35), 2.5) * median)))

    system = {"role": "system", "content": words(50)}
    turns = (
        [{"role": "user", "content": words(450)}, {"role": "assistant", "content": words(120)}] for _ in range(count)
    )
    return write_jsonl(file, [{"messages": [system, *both]} for both in turns])


def xlam_rows(file, *, one_tool_list=False):
    """With one list, that of median length stands in for all, and each call takes the name of one of its tools."""
    if not (source := os.getenv("XLAM")):
        sys.exit("Set XLAM to a JSON array of rows of Salesforce's xlam-function-calling-60k. See docs/performance.md.")
    rows = json.loads(Path(source).read_bytes())
    if one_tool_list:
        tools = sorted((row["tools"] for row in rows), key=len)[len(rows) // 2]
        names = [tool["name"] for tool in json.loads(tools)]
        for row in rows:
            calls = [call | {"name": names[n % len(names)]} for n, call in enumerate(json.loads(row["answers"]))]
            row.update(tools=tools, answers=json.dumps(calls))
    return write_jsonl(file, rows)
