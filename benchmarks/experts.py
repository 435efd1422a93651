"""LoRA on a small mixture's experts, on one CPU core: slurmtune's grouped products beside PEFT's ParamWrapper.

The model has Qwen3-30B-A3B's routing, 8 of 128 experts, at a quarter of its width. All contenders have the same
weights and rows, and take turns. Each turn is a forward and a backward pass, in CPU time.
"""

import argparse
import statistics
import time
from collections import defaultdict
from copy import deepcopy
from functools import partial

import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from slurmtune_api.recipe import Lora
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.micro_batches import CPU_TOKEN_BUDGET
from slurmtune_trainer.modeling import lora
from slurmtune_trainer.modeling.targets import choose_targets

SHAPE = {"num_hidden_layers": 4, "hidden_size": 512, "vocab_size": 8192, "head_dim": 64}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 2}
SHAPE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 192, "norm_topk_prob": True}
ROWS, ANSWER_SHARE = 2, 0.2
CONTENDERS = {  # whether its adapter is PEFT's own, and its optimizations
    "PEFT": (True, []),
    "slurmtune, groupedExperts alone": (False, ["groupedExperts"]),
    "slurmtune, all but oneDnn": (False, ["groupedExperts", "packing", "lastLayer", "chunkedLoss", "fusedLora"]),
}


def models():
    """PEFT's and ours. Their adapters are no longer zero, as after some steps."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **SHAPE))
    config = lora.lora_config(base, Lora(), targets=choose_targets(base, Lora()).settings)
    pefts, ours = get_peft_model(deepcopy(base), deepcopy(config)), lora.add_adapter(base, config, seed=0)
    for name, weight in ours.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    pefts.load_state_dict(ours.state_dict())
    return {True: pefts.train(), False: ours.train()}


def turn(model, optimizations, rows):
    """Its CPU seconds, its loss, and its gradients."""
    engine = Engine(model)
    engine.configure(optimizations)
    model.zero_grad()
    began = time.process_time()
    loss = -engine.forward(rows).logprobs.mean()
    loss.backward()
    seconds = time.process_time() - began
    engine.close()
    return seconds, loss.item(), torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=CPU_TOKEN_BUDGET, help="in a micro-batch")
    parser.add_argument("--rounds", type=int, default=5, help="after one that is not counted")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    both, length, seconds, said = models(), arguments.tokens // ROWS, defaultdict(list), {}
    trained = [position >= (1 - ANSWER_SHARE) * length for position in range(length)]
    for _ in range(1 + arguments.rounds):
        rows = list(map(partial(TokenSequence, trained=trained), torch.randint(8192, (ROWS, length)).tolist()))
        for name, (is_pefts, optimizations) in CONTENDERS.items():
            taken, loss, gradients = turn(both[is_pefts], optimizations, rows)
            seconds[name].append(taken)
            expected = gradients if is_pefts else expected  # noqa: F821 (PEFT goes first)
            said[name] = f"{loss:9.6f} {(gradients - expected).norm() / expected.norm():17.0e}"
    print(f"{'':32} {'tokens/s':>8} {'loss':>9} gradients' error  against PEFT")
    for name, (_, *own) in seconds.items():
        ratios = [theirs / ours for ours, theirs in zip(own, seconds["PEFT"][1:], strict=True)]
        against = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:32} {ROWS * length / statistics.median(own):8.0f} {said[name]}  {against}")


if __name__ == "__main__":
    main()
