"""Today's big models, by their sizes alone, and what the plan knows of a run on one."""

import json
import tempfile
from functools import cache
from pathlib import Path

from slurmtune_api.job_spec import Hardware
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary
from slurmtune_api.units import GIB
from slurmtune_trainer.core.records import DataSizes
from slurmtune_trainer.hub.model_files import find
from slurmtune_trainer.stages.resolve import plan_inputs_from, shape_of


def _config(model_type, layers, hidden, feed_forward, heads, kv_heads, head_dim, vocabulary, **others):
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
    } | others


_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
FIVE = {
    "Llama-3.1-8B": _config("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "Qwen3-32B": _config("qwen3", 64, 5120, 25600, 64, 8, 128, 151936),
    "Qwen3-30B-A3B": _config("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, **_QWEN3_EXPERTS),
    "gpt-oss-20b": _config("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, num_local_experts=32, num_experts_per_tok=4),
    "Qwen3.5-9B": {"model_type": "qwen3_5", "dtype": "bfloat16"},
}
CONFIGS = FIVE | {
    "Qwen2-1.5B": _config("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, tie_word_embeddings=True),
    "Qwen2.5-0.5B": _config("qwen2", 24, 896, 4864, 14, 2, 64, 151936, tie_word_embeddings=True),
    "Gemma-2-9B": _config("gemma2", 42, 3584, 14336, 16, 8, 256, 256000, tie_word_embeddings=True),
}
_MEMORY_GIB = {"L4": 22, "L40S": 44, "H100": 79, "H200": 140, "B200": 178}


# The GPUs on which each would usually be trained, in batches of 256.
USUAL = {
    ("Llama-3.1-8B", "lora"): (1, "H100"),
    ("Llama-3.1-8B", "full"): (16, "B200"),
    ("Qwen3-32B", "lora"): (8, "H100"),
    ("Qwen3-32B", "full"): (8, "H200"),
    ("Qwen3-30B-A3B", "lora"): (1, "H200"),
    ("Qwen3-30B-A3B", "full"): (8, "H100"),
    ("gpt-oss-20b", "lora"): (1, "H100"),
    ("gpt-oss-20b", "full"): (8, "H200"),
    ("Qwen3.5-9B", "lora"): (1, "H100"),
    ("Qwen3.5-9B", "full"): (8, "H100"),
}


def gpus(count, kind, **others):
    return Hardware(**{"gpus": count, "type": kind, "memory_bytes": _MEMORY_GIB[kind] * GIB} | others)


@cache
def _root():
    return tempfile.TemporaryDirectory()


def inputs_of(
    name, method="lora", batch=32, *, rows=45_000, mean=500, longest=2048, answers=0.5, config=None, **recipe
):
    """`answers` is the share of the tokens that is trained. `config` has changes to the model's."""
    root, text = Path(_root().name), json.dumps(CONFIGS.get(name, {}) | (config or {}))
    (folder := root / f"{name}-{hash(text)}").mkdir(exist_ok=True)
    (folder / "config.json").write_text(text)
    fields = {"model": {"source": str(folder)}, "datasets": [{"source": "/rows.jsonl"}], "method": method}
    recipe = Recipe.model_validate(fields | recipe | {"training": {"batchSize": batch} | recipe.get("training", {})})
    counts = {"tokens": rows * mean, "supervised_tokens": round(rows * mean * answers)}
    summary = DataSummary(rows=rows, train_rows=rows, holdout_rows=0, skipped_rows=0, **counts)
    sizes = DataSizes(summary=summary, longest=longest, longest_answer=round(longest * answers))
    return plan_inputs_from(recipe, shape_of(recipe, find(recipe.model), root), sizes)
