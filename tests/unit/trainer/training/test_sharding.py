"""FSDP over real ranks. One rank without it is the judge."""

import pytest
from safetensors.torch import save_file
from torch.distributed.checkpoint import FileSystemReader

from support.ranks import (
    checkpoints_over_gloo,
    holds_only_its_part,
    in_bf16,
    short_of_memory,
    wants_a_kernel_that_it_lacks,
)
from support.stages import Stages
from support.tiny import SPECIAL_TOKENS, assert_same_weights, logits_of, make_model, weights_of

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.slow]
ODD_BATCHES = {"maxSteps": 6, "batchSize": 3}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def twins(tmp_path, model, rows, **recipe):
    alone, sharded = (Stages(tmp_path / name, model, rows, training=ODD_BATCHES, **recipe) for name in ("one", "many"))
    alone.train()
    sharded.run("prepare")
    return alone, sharded


@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_shard_comes_back_on_another_gpu_count_and_strategy(tmp_path, model, alpaca, method):
    alone, sharded = twins(tmp_path, model, alpaca, method=method)
    assert sharded.train_on_ranks(2, 2, "fsdp", holds_only_its_part) == ["Stopped at step 2."] * 2
    (saved,) = sharded.workspace.scratch.glob("step-*")
    tensors = FileSystemReader(saved).read_metadata().state_dict_metadata
    assert {len(tensor.chunks) for name, tensor in tensors.items() if "step" not in name} == {1 + (method == "full")}
    assert sharded.train_on_ranks(2, 3, "ddp", checkpoints_over_gloo) == ["Stopped at step 3."] * 2
    assert sharded.train_on_ranks(3, None, "fsdp") == ["done"] * 3
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-4)
    assert_same_weights(sharded.result, alone.result, exactly=False)
    assert (logits_of(sharded.result) - logits_of(model)).abs().max() > 0.01


def test_a_sharded_run_resumes_bit_for_bit(tmp_path, model, pairs):
    recipe = {"task": "dpo", "method": "full", "training": ODD_BATCHES | {"learningRate": 1e-4}}
    alone, unbroken, broken = (Stages(tmp_path / name, model, pairs, **recipe) for name in "abc")
    alone.train()
    for stages in (unbroken, broken):
        stages.run("prepare")
    assert broken.train_on_ranks(2, 3, "fsdp") == ["Stopped at step 3."] * 2
    assert broken.train_on_ranks(2, None, "fsdp") == unbroken.train_on_ranks(2, None, "fsdp") == ["done"] * 2
    assert_same_weights(broken.result, unbroken.result, exactly=True)
    assert broken.losses == pytest.approx(alone.losses, abs=1e-4)


@pytest.mark.parametrize("kind", [EXPERTS, {"model_type": "gemma3"}], ids=["fused experts", "a vision tower"])
def test_tied_embeddings_with_an_untrained_end_token_are_sharded_too(tmp_path, alpaca, kind):
    base = make_model(tmp_path / "base", tie_word_embeddings=True, **kind)
    weights = {name: weight.clone() for name, weight in weights_of(base).items()}
    (table,) = [weight for name, weight in weights.items() if "embed_tokens" in name]
    table[SPECIAL_TOKENS.index("<|im_end|>")] = 0
    save_file(weights, base / "model.safetensors")
    alone, sharded = twins(tmp_path, base, alpaca)
    assert sharded.train_on_ranks(2, None, "fsdp", holds_only_its_part) == ["done"] * 2
    assert any("trainable_tokens" in name for name in weights_of(sharded.result))
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_mixed_precision_follows_fp32(tmp_path, model, alpaca, method):
    alone, sharded = twins(tmp_path, model, alpaca, method=method)
    assert sharded.train_on_ranks(2, None, "fsdp", in_bf16) == ["done"] * 2
    assert sharded.losses == pytest.approx(alone.losses, abs=0.1)
    assert sharded.losses != pytest.approx(alone.losses, abs=1e-4)


def test_a_kernel_that_fails_in_mid_pass_leaves_a_sharded_model_whole(tmp_path, model, alpaca):
    alone, sharded = twins(tmp_path, model, alpaca, method="full")
    assert sharded.train_on_ranks(2, None, "fsdp", wants_a_kernel_that_it_lacks) == ["done"] * 2
    assert_same_weights(sharded.result, alone.result, exactly=False)


def test_a_sharded_job_that_runs_out_of_memory_leaves_the_next_a_leaner_layout(tmp_path, model, alpaca):
    alone, sharded = twins(tmp_path, model, alpaca, method="full")
    assert "The next attempt" in sharded.train_on_ranks(2, None, "fsdp", short_of_memory)[0]
    assert sharded.train_on_ranks(2, None, "fsdp", short_of_memory) == ["done"] * 2
    assert_same_weights(sharded.result, alone.result, exactly=False)
