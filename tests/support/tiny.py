"""Tiny random models of a real architecture, and generated rows for them to train on."""

import json
import random
from importlib.resources import files
from pathlib import Path

SPECIAL_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>", "<s>", "</s>"),
]
CITIES = ["Oslo", "Lima", "Perth", "Cairo", "Osaka", "Porto", "Quito"]
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": None,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER = {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
FORECAST = {
    "name": "forecast",
    "description": "The weather.",
    "parameters": {"city": {"type": "str"}, "days": {"type": "int, optional"}},
}


def chat_template(name):
    return files("trl").joinpath("chat_templates", f"{name}.jinja").read_text(encoding="utf-8")


def xlam_rows(count=40):
    rows = []
    for days in range(count):
        city = CITIES[days % len(CITIES)]
        answers = [{"name": "forecast", "arguments": {"city": city, "days": days}}]
        query = f"Weather in {city} for {days} days{', please' * (days % 4)}?"
        rows.append({"query": query, "tools": json.dumps([FORECAST]), "answers": json.dumps(answers)})
    return rows


def alpaca_rows(count=40):
    """Of unequal lengths, in prompt and in answer."""
    pick = random.Random(0)
    trips = [pick.choices(CITIES, k=pick.randint(1, 6)) for _ in range(count)]
    return [
        {"instruction": f"Trip {number}: list it backwards.", "input": " ".join(trip), "output": " ".join(trip[::-1])}
        for number, trip in enumerate(trips)
    ]


def pair_rows(count=40):
    """The trip backwards is preferred to a refusal of one length or another."""
    return [
        {
            "prompt": f"{row['instruction']} {row['input']}",
            "chosen": row["output"],
            "rejected": "No. " * (1 + number % 3),
        }
        for number, row in enumerate(alpaca_rows(count))
    ]


def text_rows(count=40):
    return [{"text": " ".join(row.values())} for row in alpaca_rows(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def make_tokenizer(template="smollm2", eos="<|im_end|>"):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    corpus = [json.dumps(row).replace("\\", "") for row in xlam_rows() + alpaca_rows()] + [chat_template("smollm2")] * 2
    bpe.train_from_iterator(corpus, vocab_size=480, special_tokens=SPECIAL_TOKENS, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token=eos, pad_token=eos)
    tokenizer.chat_template = template and chat_template(template)
    return tokenizer


def config_of(model_type, **changes):
    from transformers import AutoConfig

    sizes = SIZES | changes
    return AutoConfig.for_model(model_type, **{"text_config": sizes, **_TOWER} if model_type == "gemma3" else sizes)


def make_model(folder, seed=0, model_type="llama", template="smollm2", eos="<|im_end|>", **changes):
    """The default template is SmolLM2's, which drops tools in silence."""
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = make_tokenizer(template, eos)
    config = config_of(model_type, **{"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | changes)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for path in folder.iterdir():
        path.chmod(0o644)
    return folder


def weights_of(folder):
    from safetensors.torch import load_file

    return {name: weight for path in Path(folder).glob("*.safetensors") for name, weight in load_file(path).items()}


def assert_same_weights(one, other, *, exactly, moved=5e-3):
    import torch

    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 0, "atol": 2e-4}
    weights = weights_of(one)
    assert weights
    assert all(weight.abs().max() > moved for weight in weights.values()), "training hardly moved the adapter"
    torch.testing.assert_close(weights, weights_of(other), **tolerance)


def logits_of(folder):
    """Through plain Transformers or PEFT, as a user would load the folder."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    kind = AutoPeftModelForCausalLM if (Path(folder) / "adapter_config.json").exists() else AutoModelForCausalLM
    with torch.no_grad():
        return kind.from_pretrained(folder, dtype=torch.float32)(input_ids=torch.tensor([[20, 30, 40]])).logits
