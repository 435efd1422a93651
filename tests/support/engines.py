"""Tiny models in memory, and one step of them on rows that have something of everything."""

import random
from contextlib import closing, contextmanager
from itertools import pairwise

import numpy
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from slurmtune_api.recipe import Lora
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.packing import ForwardRequest
from slurmtune_trainer.modeling.lora import add_adapter, freeze_towers, lora_config
from slurmtune_trainer.modeling.mesh import Mesh, RankInfo
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.tasks.base import Sample
from slurmtune_trainer.tasks.sft import Sft
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from support.tiny import config_of

# Windows are shorter than the rows, and caps lower than the logits.
_WINDOW = {"sliding_window": 12}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
HYBRIDS = {
    "qwen3_5_text": _DELTA | {"head_dim": 16, "rope_parameters": _MROPE},
    "qwen3_next": _DELTA | _EXPERTS | {"head_dim": 16, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16, "conv_bias": True},
}
HYBRID_CASES = ["qwen3_5_text", pytest.param("qwen3_next", marks=pytest.mark.extended), "lfm2"]
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS,
    "mistral": _WINDOW,
    "gemma2": _WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3": _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _WINDOW,
    "gpt_oss": _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 4.0},
}
VOCABULARY = 200


def tiny_model(family, *, adapter=True, device="cpu", dtype=torch.float32, **changes):
    """Its adapter is no longer zero, as after some steps."""
    torch.manual_seed(0)
    config = config_of(
        family, **{"vocab_size": VOCABULARY, "eos_token_id": 1} | (FAMILIES | HYBRIDS).get(family, {}) | changes
    )
    base = AutoModelForCausalLM.from_config(config, dtype=dtype if adapter else torch.float32).to(device)
    for name, weight in base.named_parameters():
        if name.endswith("A_log"):  # as initialised, a state is forgotten within a token or two, and no leak would show
            torch.nn.init.uniform_(weight, -5, -2)
    if not adapter:
        return freeze_towers(base).train()
    model = add_adapter(base, lora_config(base, Lora(rank=4, alpha=6)), seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model.train()


def rows():
    draw = random.Random(0)
    prefix, branch, *ends = (draw.choices(range(VOCABULARY), k=count) for count in (20, 12, 9, 8, 27, 7, 6))
    tokens = [
        prefix + ends[2],
        prefix + branch + ends[0],
        prefix + ends[3],
        prefix + branch + ends[1],
        prefix + ends[4],
    ]
    answers = [[*range(25, 31), *range(40, 47)], range(35, 41), range(22, 27), range(33, 40), range(21, 26)]
    return [TokenSequence(row, [n in own for n in range(len(row))]) for row, own in zip(tokens, answers, strict=True)]


def awkward_requests(seed):
    """Rows of one token, rows that repeat or start another, branches a token apart, and rows of several chunks."""
    draw = random.Random(seed)
    rows = [draw.choices(range(VOCABULARY), k=12)]
    for _ in range(9):
        start = draw.choice(rows)
        kept = start[: draw.choice([0, 8, 9, 10, len(start) - 1, len(start)])]
        rows.append(kept + draw.choices(range(VOCABULARY), k=draw.choice([0, 1, 2, 5, 70])) or [7])
    return [ForwardRequest(numpy.array(row), numpy.arange(len(row))) for row in (sorted(rows) if seed % 2 else rows)]


def one_rank(device):
    return ProcessGroup(RankInfo(), device, Reporter(lambda _: None), hang_seconds=60)


def one_step(model, optimizations, budget=10**6, checkpointed_share=0, selective=False, samples=None):
    """Each row's loss, and the gradients of a sum in which each has a weight of its own, as in DPO."""
    samples, losses = samples or [Sample([row]) for row in rows()], {}
    model.zero_grad()
    with closing(Engine(model)) as engine:
        engine.chunk_tokens = 4
        engine.configure(optimizations)
        runner = MicroBatchRunner(
            engine, Layout(Mesh(), budget, checkpointed_share, selective), one_rank(model.device), lambda: None
        )
        for batch, prefix in runner.micro_batches(samples):
            found = runner.forward([samples[index] for index in batch], prefix, Sft(None).losses)
            sum((index - 1.5) / 20 * loss for index, loss in zip(batch, found, strict=True)).backward()
            losses.update(zip(batch, found.detach(), strict=True))
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return torch.stack([losses[index] for index in sorted(losses)]), gradients


def assert_same_step(found, plain, case="", tolerance=1e-4):
    """Each gradient within that share of its size, or of the usual size where it is next to nothing."""
    torch.testing.assert_close(found[0], plain[0], rtol=tolerance / 4, atol=0, msg=lambda text: f"{case}: {text}")
    usual = torch.stack([gradient.norm() for gradient in plain[1].values()]).median()
    assert usual > 0
    for name, gradient in plain[1].items():
        assert (found[1][name] - gradient).norm() <= tolerance * max(gradient.norm(), usual), f"{case}: {name}"


def varlen_on_a_cpu(
    query, key, value, query_starts, key_starts, longest_query, longest_key, *, scale, window_size, **_
):
    """What flash attention documents: a row's last query and last key are aligned, and a window counts back."""
    found = []
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        q, k, v = (part.transpose(0, 1) for part in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        assert q.shape[1] <= longest_query and k.shape[1] <= longest_key
        mask, offset = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool), k.shape[1] - q.shape[1]
        mask = mask.tril(offset + window_size[1]).triu(offset - window_size[0] if window_size[0] >= 0 else -(10**6))
        found.append(scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(found)


@contextmanager
def flash_kernels_on_a_cpu():
    """Lets torch's own `varlen_attn` run here, backward too, by giving each row to torch's flash kernel for CPUs."""
    aten = torch.ops.aten

    def each_row(query_starts, key_starts, is_causal, left, right):
        assert right == 0 and is_causal == (left < 0)
        for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
            distances = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
            seen = (distances >= 0) & (distances <= (left if left >= 0 else 10**6))
            yield slice(*queries), slice(*keys), torch.where(seen, 0.0, -torch.inf)

    def batched(tensor):
        return tensor.transpose(0, 1)[None].contiguous()

    def joined(parts):
        return torch.cat(parts, dim=2)[0].transpose(0, 1).contiguous()

    def forward(q, k, v, starts_q, starts_k, _, __, dropout, is_causal, debug, *, scale=None, **window):
        found = [
            aten._scaled_dot_product_flash_attention_for_cpu(
                batched(q[queries]), batched(k[keys]), batched(v[keys]), attn_mask=mask, scale=scale
            )
            for queries, keys, mask in each_row(starts_q, starts_k, is_causal, *sides(window))
        ]
        outputs, logsumexps = zip(*found, strict=True)
        return joined(outputs), torch.cat(logsumexps, dim=2)[0], *(torch.empty(0) for _ in range(3))

    def backward(
        gradient, q, k, v, output, lse, starts_q, starts_k, _, __, dropout, is_causal, *___, scale=None, **window
    ):
        found = []
        for queries, keys, mask in each_row(starts_q, starts_k, is_causal, *sides(window)):
            given = (
                *map(batched, [gradient[queries], q[queries], k[keys], v[keys], output[queries]]),
                lse[None, :, queries],
            )
            kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
            found.append(kernel(*given, 0.0, False, attn_mask=mask, scale=scale))
        return tuple(map(joined, zip(*found, strict=True)))

    def sides(window):
        return window["window_size_left"], window["window_size_right"]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
