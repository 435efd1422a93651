"""What a test can have each rank do before it trains."""

import torch

from slurmtune_trainer.engine.micro_batches import CPU_TOKEN_BUDGET
from slurmtune_trainer.modeling import device
from slurmtune_trainer.planning import plan
from slurmtune_trainer.training import layout
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner


def holds_only_its_part():
    """Checks the model as it comes from the loader, before anything else could shard it."""
    real = layout.load_base

    def load_base(*arguments, **options):
        model = real(*arguments, **options)
        assert sum(weight.to_local().numel() for weight in model.parameters()) <= 0.55 * model.num_parameters()
        return model

    layout.load_base = load_base


def in_bf16():
    """As a GPU would compute, but for its kernels."""
    real = plan.optimizations_for
    device.has_bf16 = lambda _: True
    plan.optimizations_for = lambda unsupported, _, **options: real(unsupported, "fp32 gpu", **options)


def wants_a_kernel_that_it_lacks():
    real = plan.optimizations_for
    plan.optimizations_for = lambda unsupported, _, **options: real(unsupported, "bf16 gpu", **options)
    real_set_layout = MicroBatchRunner.set_layout

    def set_layout(runner, layout):
        assert {"packing", "flashAttention"} & set(runner.engine.optimizations) == {"packing"}
        real_set_layout(runner, layout)

    MicroBatchRunner.set_layout = set_layout


def joins_a_group_even_alone():
    """NCCL allows one rank on a GPU, so with one GPU that is the only group there can be."""
    real = ProcessGroup.__init__

    def init(ranks, *arguments):
        real(ranks, *arguments)
        if ranks.world_size == 1:
            ranks.init_process_group()
        assert torch.distributed.get_backend() == {"cuda": "nccl", "cpu": "gloo"}[ranks.device.type]

    ProcessGroup.__init__ = init


def short_of_memory():
    """A CPU cannot be made to raise a GPU's error."""
    real = MicroBatchRunner.forward

    def forward(runner, *arguments):
        losses = real(runner, *arguments)
        if runner.layout.token_budget >= CPU_TOKEN_BUDGET and not runner.layout.checkpointed_share:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return losses

    MicroBatchRunner.forward = forward
