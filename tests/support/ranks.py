"""What a test can have each rank do before it trains."""

import torch

from slurmtune_trainer import models
from slurmtune_trainer.planning import plan
from slurmtune_trainer.planning.memory import CPU_MICRO_BATCH
from slurmtune_trainer.train import fitting
from slurmtune_trainer.train.passes import Passes
from slurmtune_trainer.train.ranks import Ranks


def holds_only_its_part():
    """Checks the model as it comes from the loader, before anything else could shard it."""
    real = fitting.load_base

    def load_base(*arguments, **options):
        model = real(*arguments, **options)
        assert sum(weight.to_local().numel() for weight in model.parameters()) <= 0.55 * model.num_parameters()
        return model

    fitting.load_base = load_base


def in_bf16():
    """As a GPU would compute, but for its kernels."""
    real = plan.savings_for
    models.has_bf16 = lambda _: True
    plan.savings_for = lambda misfits, _, **options: real(misfits, "fp32 gpu", **options)


def wants_a_kernel_that_it_lacks():
    real = plan.savings_for
    plan.savings_for = lambda misfits, _, **options: real(misfits, "bf16 gpu", **options)
    real_adopt = Passes.adopt

    def adopt(passes, layout):
        assert {"packing", "flashAttention"} & set(passes.engine.savings) == {"packing"}
        real_adopt(passes, layout)

    Passes.adopt = adopt


def meets_even_alone():
    """NCCL allows one rank on a GPU, so with one GPU that is the only group there can be."""
    real = Ranks.__init__

    def meet(ranks, *arguments):
        real(ranks, *arguments)
        if ranks.count == 1:
            ranks.meet()
        assert torch.distributed.get_backend() == {"cuda": "nccl", "cpu": "gloo"}[ranks.device.type]

    Ranks.__init__ = meet


def short_of_memory():
    """A CPU cannot be made to raise a GPU's error."""
    real = Passes.over

    def over(passes, *arguments):
        for found in real(passes, *arguments):
            if passes.layout.token_budget >= CPU_MICRO_BATCH and not passes.layout.recompute:
                raise torch.OutOfMemoryError("CUDA out of memory")
            yield found

    Passes.over = over
