"""The self-test's random models, its rows and its recipes. Nothing is downloaded."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from slurmtune_api.recipe import Method, Recipe
from slurmtune_trainer.core.files import atomic_write, write_text
from slurmtune_trainer.stages.selftest.cases import Family

STEPS, HOLDOUT_ROWS = 8, 8
_MOST_ROWS = 2048
_SYSTEM = "Name the stops."  # a prefix for rows to share, too short to flatter the speed
_WORDS = ("Oslo", "Lima", "Perth", "Cairo", "Osaka", "Porto", "Quito", "Accra")
_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Scale(NamedTuple):
    hidden: int
    head: int
    layers: int
    experts: int
    vocabulary: int
    answer_words: int
    """The mean. A word takes six tokens."""
    rows_per_rank: int
    token_budget: int
    learning_rate: float | None = None


# Wide enough to keep a GPU busy, and shallow enough that a checkpoint of all weights takes seconds.
FOR_GPUS = Scale(2048, 128, 4, 16, 16384, answer_words=80, rows_per_rank=32, token_budget=8192)
FOR_CPUS = Scale(64, 16, 2, 8, 320, answer_words=4, rows_per_rank=3, token_budget=128, learning_rate=2e-3)


def recipe_of(folder: Path, family: Family, method: Method, scale: Scale, ranks: int) -> Recipe:
    """Writes the model and the rows if they are not there."""
    model, rows, batch = folder / family, folder / "rows.jsonl", scale.rows_per_rank * ranks
    if not model.exists():
        with atomic_write(model) as draft:
            _write_model(draft, family, scale)
    if not rows.exists():
        write_text(rows, _rows(min(STEPS * batch, _MOST_ROWS) + HOLDOUT_ROWS, scale))
    return Recipe.model_validate(
        {
            "method": method,
            "model": {"source": str(model)},
            "datasets": [{"source": str(rows)}],
            "data": {"holdoutRows": HOLDOUT_ROWS},
            "training": {"maxSteps": STEPS, "batchSize": batch, "learningRate": scale.learning_rate},
        }
    )


def _rows(count: int, scale: Scale) -> str:
    """Of unequal lengths. There are few words, so that a few steps lower the loss."""
    draw, lines = random.Random(0), []
    for number in range(count):
        stops = draw.choices(_WORDS, k=draw.randint(scale.answer_words // 2, scale.answer_words * 3 // 2))
        turns = {"system": _SYSTEM, "user": f"Trip {number}", "assistant": " ".join(stops)}
        lines.append(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}))
    return "\n".join(lines) + "\n"


def _write_model(folder: Path, family: Family, scale: Scale) -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    by_byte.add_special_tokens([_START, _END])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token=_END, pad_token=_END)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_architecture(family, scale), eos_token_id=tokenizer.eos_token_id)
    # In fp32, since trained weights are stored as the base is, and bf16 would round away what the cases compare.
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)


def _architecture(family: Family, scale: Scale) -> dict[str, Any]:
    """Qwen3, Qwen3-MoE and Qwen3.5, in about their own proportions. gpt-oss is there for its attention sinks."""
    heads = scale.hidden // scale.head
    common = {
        "hidden_size": scale.hidden,
        "intermediate_size": 3 * scale.hidden,
        "num_hidden_layers": scale.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": scale.head,
        "vocab_size": scale.vocabulary,
    }
    if family == "dense":
        return common | {"model_type": "qwen3"}
    if family == "mixture":
        experts = {"num_experts": scale.experts, "num_experts_per_tok": scale.experts // 4}
        return common | experts | {"model_type": "qwen3_moe", "moe_intermediate_size": scale.hidden // 4}
    if family == "gpt-oss":
        sizes = {"num_hidden_layers": 2, "intermediate_size": scale.hidden // 4, "sliding_window": scale.head}
        return common | sizes | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
    return common | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * (scale.layers - 1) + ["full_attention"],
        "linear_key_head_dim": scale.head,
        "linear_value_head_dim": scale.head,
        "linear_num_key_heads": heads // 2,
        "linear_num_value_heads": heads,
    }
