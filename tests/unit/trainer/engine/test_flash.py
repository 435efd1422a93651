"""Flash attention with sinks, and the choice of its version."""

import logging
import sys
from contextlib import closing

import pytest
import torch
from torch.nn import attention as torch_attention

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine import flash
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.optimizations import optimizations_for
from slurmtune_trainer.engine.parity_check import check_parity
from support.engines import assert_same_step, flash_kernels_on_a_cpu, one_step, tiny_model

FLASH = ["packing", "sharedPrefix", "lastLayer", "flashAttention"]
LATEST = [*FLASH, "latestFlashAttention"]
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def kernels():
    with flash_kernels_on_a_cpu():
        yield


@pytest.mark.parametrize("checkpointed_share", [0, 1])
def test_sinks_give_eager_attentions_loss_and_gradients(checkpointed_share):
    model = tiny_model("gpt_oss", adapter=False, initializer_range=0.2)
    sinks = {name: weight for name, weight in model.named_parameters() if name.endswith("sinks")}
    for weight in sinks.values():
        weight.data = torch.tensor([-30.0, 0.0, 2.0, 5.0])
    plain, found = one_step(model, []), one_step(model, FLASH, budget=48, checkpointed_share=checkpointed_share)
    assert_same_step(found, plain)
    for name in sinks:
        assert plain[1][name][1:].abs().min() > 1e-5
        torch.testing.assert_close(found[1][name], plain[1][name], rtol=1e-3, atol=1e-7)


def test_with_sinks_a_token_keeps_as_much_in_a_long_row_as_in_a_short_one():
    def kept_by_token(optimizations, length):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with closing(Engine(model)) as engine, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            engine.configure(optimizations)
            engine.forward([TokenSequence([3] * length, [True] * length)])
        return sum(kept.values()) / length

    model = tiny_model("gpt_oss", adapter=False)
    assert kept_by_token(FLASH, 512) <= kept_by_token(FLASH, 128)
    assert kept_by_token(["packing"], 512) > 1.5 * kept_by_token(["packing"], 128)


def test_sinks_get_flash_attention_and_soft_caps_do_not():
    assert "flashAttention" not in find_unsupported(tiny_model("gpt_oss"), trains=True)
    assert find_unsupported(tiny_model("gemma2"), trains=True)["flashAttention"] == "attention has a soft cap"
    narrow = tiny_model("mimo_v2_flash", adapter=False, v_head_dim=4, n_routed_experts=8, moe_intermediate_size=8)
    assert find_unsupported(narrow, trains=True)["flashAttention"] == "values and keys differ in width"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*versions):
        if 3 in versions:
            (tmp_path / "flash_attn_interface.py").touch()
        if 4 in versions:
            (tmp_path / "flash_attn_4-4.0.0.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_a_later_version_is_tried_only_where_one_is_installed(install):
    def planned(unsupported=None, device="bf16 gpu"):
        return optimizations_for(unsupported or {}, device, adapter=True)

    assert "latestFlashAttention" not in [*planned().used, *planned().skipped]
    install(4)
    assert "latestFlashAttention" in planned().used
    assert "latestFlashAttention" not in planned(device="fp32 gpu").used
    assert planned({"packing": "why"}).skipped["latestFlashAttention"] == "needs flashAttention"


@pytest.mark.parametrize(
    ("capability", "installed", "chosen"),
    [(9, [3, 4], "FA3"), (9, [4], "FA4"), (10, [3, 4], "FA4"), (10, [3], None), (8, [3, 4], None)],
)
def test_the_version_suits_the_gpu(install, monkeypatch, caplog, capability, installed, chosen):
    install(*installed)
    flash._log_once.cache_clear()
    monkeypatch.setattr(flash, "_capability", lambda _: capability)
    for name in ("FA3", "FA4"):  # their packages need a GPU
        handle = torch.nn.Identity().register_forward_hook(print)
        monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, name, lambda handle=handle: handle)
    with closing(Engine(tiny_model("llama"))) as engine, caplog.at_level(logging.INFO):
        failures = check_parity(engine, LATEST)
        assert torch_attention.current_flash_attention_impl() == chosen
        assert engine.optimizations == (LATEST if chosen else FLASH)
    assert (
        f"is FlashAttention {chosen[-1]}" in caplog.text if chosen else "this GPU" in failures["latestFlashAttention"]
    )
    assert torch_attention.current_flash_attention_impl() is None


def test_a_broken_install_falls_back_to_version_2(install, monkeypatch):
    install(3)
    monkeypatch.setattr(flash, "_capability", lambda _: 9)
    with closing(Engine(tiny_model("llama"))) as engine:
        assert "does not expose FA3" in check_parity(engine, LATEST)["latestFlashAttention"]
        assert engine.optimizations == FLASH
    del sys.modules["flash_attn_interface"]
