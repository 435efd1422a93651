"""Tiny random models of a real architecture, and generated rows for them to train on."""

import json
import random
from importlib.resources import files

SPECIAL_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>", "<s>", "</s>"),
]
CITIES = ["Oslo", "Lima", "Perth", "Cairo", "Osaka", "Porto", "Quito"]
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


def make_model(folder, seed=0):
    """Its template is SmolLM2's, which drops tools in silence."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = make_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.2,
        **sizes,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for path in folder.iterdir():
        path.chmod(0o644)
    return folder


def adapter_weights(folder):
    from safetensors.torch import load_file

    return load_file(f"{folder}/adapter_model.safetensors")


def assert_same_weights(one, other, *, exactly):
    import torch

    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 0, "atol": 2e-4}
    weights = adapter_weights(one)
    assert all(weight.abs().max() > 5e-3 for weight in weights.values()), "training hardly moved the adapter"
    torch.testing.assert_close(weights, adapter_weights(other), **tolerance)
