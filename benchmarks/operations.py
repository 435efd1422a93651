"""Counts the kernels, FLOPs and bytes of a LoRA step of Llama-3.1-8B, traced on fake tensors, and so needs no GPU.

The times are estimates for an H100: each kernel takes what its arithmetic or its memory traffic needs, whichever is
longer, and none waits for the host. Compiled graphs are the real ones, with the fusion that `fused_kernels` assumes.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

import workloads
from slurmtune_api.recipe import Lora
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.modeling import device, lora

ROWS, LENGTH, ANSWER, RANK = 12, 512, 102, 16
PEAK_FLOPS, PRODUCT_FLOPS, ATTENTION_FLOPS, BYTES_PER_SECOND = 989e12, 750e12, 220e12, 2.8e12
EAGER = ["packing", "sharedPrefix", "lastLayer", "chunkedLoss", "fusedLora", "flashAttention"]
COMPILED = [*EAGER, "compiledLayers"]
CASES = {  # the optimizations, the checkpointed share, and whether selectively
    "plain path": ([], 0, False),
    "eager": (EAGER, 0, False),
    "compiled": (COMPILED, 0, False),
    "compiled, selective": (COMPILED, 1, True),
    "compiled, recomputed": (COMPILED, 1, False),
}
KINDS = ("base", "attention", "LoRA", "elementwise")
PRODUCTS = ("mm", "addmm", "addmm_")
GATHERS = ("embedding", "index_select", "nll_loss_forward", "zeros_like", "ones_like", "new_zeros")


def tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def size_of(values):
    """In bytes. An expanded tensor is no larger than its storage."""
    return sum(min(one.numel() * one.element_size(), one.untyped_storage().nbytes()) for one in tensors(values))


def name_of(operator):
    return operator.name().partition("::")[2].partition(".")[0] if hasattr(operator, "name") else ""


def is_free(operator):
    return getattr(operator, "is_view", False) or name_of(operator) == "_unsafe_view" or "empty" in name_of(operator)


def is_fusible(operator):
    name = name_of(operator)
    return not (name in PRODUCTS or name == "sum_of_products" or "attn" in name or "attention" in name)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.totals, self.seconds, self.is_in_graph = Counter(), Counter(), False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, kind, size, flops=0, speed=PRODUCT_FLOPS):
        self.totals.update(kernels=1, flops=flops, bytes=size)
        self.seconds[kind] += max(flops / speed, size / BYTES_PER_SECOND)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = name_of(func)
        if name == "sum_of_products":
            from slurmtune_trainer.engine.sum_of_products import accumulate

            with self:
                return accumulate(*args)
        result = func(*args, **kwargs or {})
        if name in PRODUCTS:
            left, right = args[-2:]
            kind = "LoRA" if min(*left.shape, *right.shape) <= 3 * RANK else "base"
            if name == "addmm" and args[0].ndim == 2:  # cuBLAS adds in place, so torch copies first
                self.add(kind, 2 * size_of(result))
            self.add(kind, size_of((args, result)), 2 * left.numel() * right.shape[1])
        elif not is_fusible(func):  # causal, and the backward pass computes the scores again
            flops = 2 * LENGTH * args[0].numel() * (2.5 if "backward" in name else 1)
            self.add("attention", size_of((args, result)), flops, ATTENTION_FLOPS)
        elif tensors(result) and not (is_free(func) or self.is_in_graph):
            read = result if name in GATHERS else args[-1] if name == "index_copy_" else args
            self.add("elementwise", size_of(read) + size_of(read if name == "index_copy_" else result))
        return result

    def compiler(self, graph, _):
        sizes = fused_kernels(graph.graph)

        def run(*inputs):
            for size in sizes:
                self.add("elementwise", size)
            with mock.patch.object(self, "is_in_graph", True):
                return graph(*inputs)

        return make_boxed_func(run)


def fused_kernels(graph):
    """The bytes of each, if all elementwise operations and reductions that touch between two products become one."""

    def source(node):
        is_alias = node.op == "call_function" and is_free(node.target) and node.all_input_nodes
        return source(node.all_input_nodes[0]) if is_alias else node

    depth, kernel_of = defaultdict(int), {}
    nodes = [node for node in graph.nodes if source(node) is node]
    inputs = {node: {source(one) for one in node.all_input_nodes} for node in nodes}
    for node in nodes:
        fuses = node.op == "call_function" and is_fusible(node.target)
        depth[node] = max((depth[one] for one in inputs[node]), default=0) + (not fuses)
        if fuses:
            touching = [kernel_of[one] for one in inputs[node] if one in kernel_of and depth[one] == depth[node]]
            members = frozenset({node}).union(*touching)
            kernel_of |= dict.fromkeys(members, members)
    sizes = []
    for members in set(kernel_of.values()):
        read = {one for node in members for one in inputs[node]} - members
        written = {one for node in nodes if node not in members for one in inputs[node]} & members
        sizes.append(size_of([node.meta.get("val") for node in read | written]))
    return sizes


def llama():
    with no_init_weights():
        base = AutoModelForCausalLM.from_config(workloads.config_of("Llama-3.1-8B"), dtype=torch.bfloat16)
    # Module.to swaps fake tensors, which torch then refuses.
    with mock.patch.object(torch.utils, "swap_tensors", lambda weight, new: setattr(weight, "data", new.data)):
        return lora.add_adapter(base, lora.lora_config(base, Lora(rank=RANK)), seed=0).train()


def trace(model, optimizations, share, selective):
    """One micro-batch, forward and backward."""
    rows = [TokenSequence([row] * LENGTH, [False] * (LENGTH - ANSWER) + [True] * ANSWER) for row in range(ROWS)]
    kernels, real = Kernels(), torch.compile
    backend = aot_autograd(fw_compiler=kernels.compiler, partition_fn=min_cut_rematerialization_partition)
    torch.compiler.reset()
    model.zero_grad()
    with closing(Engine(model)) as engine:
        with mock.patch.object(torch, "compile", lambda function, **_: real(function, backend=backend, dynamic=False)):
            (partial(engine.configure, selective=True) if selective else engine.configure)(optimizations, share)
        with kernels:
            engine.forward(rows).logprobs.sum().backward()
    return kernels


def report(cases):
    print(f"{'':21} kernels   TFLOP      GB " + " ".join(f"{kind:>11}" for kind in KINDS) + "  total ms   MFU")
    with mock.patch.object(device, "has_bf16", lambda _: True), FakeTensorMode(allow_non_fake_inputs=True):
        model = llama()
        useful = 4 * (model.num_parameters() - model.get_input_embeddings().weight.numel()) * ROWS * LENGTH
        for name in cases:
            kernels = trace(model, *CASES[name])
            totals, seconds = kernels.totals, kernels.seconds.total()
            counts = f"{totals['kernels']:7} {totals['flops'] / 1e12:7.1f} {totals['bytes'] / 1e9:7.0f}"
            times = " ".join(f"{1000 * kernels.seconds[kind]:11.0f}" for kind in KINDS)
            print(f"{name:21} {counts} {times} {1000 * seconds:9.0f} {useful / seconds / PEAK_FLOPS:5.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--commit", help="trace that commit's trainer, in place of this one")
    arguments = parser.parse_args()
    if not arguments.commit:
        report(arguments.cases)
        return
    with tempfile.TemporaryDirectory() as folder:
        environment = workloads.checked_out(arguments.commit, folder)
        subprocess.run([sys.executable, __file__, "--cases", *arguments.cases], env=environment, check=True)


if __name__ == "__main__":
    main()
