"""The start-up check when memory runs out, or ranks differ."""

from contextlib import closing

import pytest
import torch

from slurmtune_trainer.engine import fused_lora
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.parity_check import Workload, check_parity
from support.engines import tiny_model

WANTED = ["packing", "chunkedLoss", "fusedLora"]
ERRORS = {
    "torch's": torch.OutOfMemoryError("CUDA out of memory."),
    "the compiler's": RuntimeError("backend='inductor' raised:\nOutOfMemoryError: CUDA out of memory."),
    "cuBLAS's": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "Triton's": RuntimeError("Triton Error [CUDA]: out of memory"),
}


@pytest.mark.parametrize(
    ("path", "error"), [("plain", "torch's"), *(("optimized", error) for error in ERRORS)], ids=str
)
def test_running_out_of_memory_is_raised_and_leaves_the_model_as_it_was(path, error, monkeypatch):
    model = tiny_model("llama")
    ups = [weight.data.zero_() for name, weight in model.named_parameters() if "lora_B" in name]

    def fail(*_):
        assert all(weight.any() for weight in ups)
        raise ERRORS[error]

    with closing(Engine(model)) as engine:
        chunk_tokens = engine.chunk_tokens
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(*((model.lm_head, "forward") if path == "plain" else (fused_lora, "sum_of_products")), fail)
            check_parity(engine, WANTED)
        assert not any(weight.any() for weight in ups)
        assert all(weight.grad is None for weight in model.parameters())
        assert (model.training, engine.chunk_tokens, engine.optimizations) == (True, chunk_tokens, [])
        assert check_parity(engine, WANTED) == {}


@pytest.mark.parametrize(("share", "selective", "passes"), [(0, False, 1), (1, False, 2), (1, True, 2)])
def test_both_paths_run_under_the_layouts_checkpointing(share, selective, passes):
    model, calls = tiny_model("llama"), []
    model.get_decoder().layers[0].mlp.act_fn.register_forward_hook(lambda *_: calls.append(1))
    with closing(Engine(model)) as engine:
        assert check_parity(engine, WANTED, Workload(checkpointed_share=share, selective=selective)) == {}
    assert len(calls) == 2 * passes


def test_no_rank_begins_a_pass_with_a_kernel_that_another_was_refused(monkeypatch):
    answers = iter([True, True])  # to whether any rank failed to configure all of them, and then that one alone
    monkeypatch.setattr(fused_lora, "sum_of_products", lambda *_: pytest.fail("it began the pass"))
    with closing(Engine(tiny_model("llama"))) as engine:
        failures = check_parity(engine, ["fusedLora"], sharded=True, any_rank=lambda _: next(answers))
    assert failures == {"fusedLora": "failed on another rank"}
