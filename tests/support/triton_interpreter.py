"""As a script: packed hybrids through flash-linear-attention's own kernels, run on a CPU by Triton's interpreter."""

import os
from contextlib import closing

os.environ.update(TRITON_INTERPRET="1", FLA_CACHE_RESULTS="0")


class LoopIndex(int):
    """The interpreter runs a kernel's loops in Python, whose integers lack the cast that compiled ones have."""

    def to(self, _):
        return int(self)


def main():
    import torch
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    from slurmtune_trainer.engine.engine import Engine
    from support.engines import assert_same_step, awkward_requests, one_step, tiny_model

    Autotuner._bench = lambda *_, **__: [1.0] * 3  # it would time each configuration on a GPU
    chunk_delta_h.range = lambda *bounds: map(LoopIndex, range(*map(int, bounds)))
    kernels, requests = ["packing", "sharedPrefix", "linearAttention"], awkward_requests(1)
    delta = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 1}
    delta |= {
        "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_hidden_layers": 2,
    }
    for family, sizes in {"qwen3_5_text": delta, "lfm2": {}}.items():
        model, found = tiny_model(family, adapter=False, initializer_range=0.2, **sizes), []
        assert_same_step(one_step(model, kernels, budget=48), one_step(model, []), family)
        for optimizations in (kernels, []):
            with closing(Engine(model)) as engine:
                engine.configure(optimizations)
                losses = engine.logits(requests).logsumexp(-1)
                gradients = torch.autograd.grad(losses.sum(), list(model.parameters()))
                found.append((losses.detach(), dict(zip(dict(model.named_parameters()), gradients, strict=True))))
        assert_same_step(*found, family)


if __name__ == "__main__":
    main()
