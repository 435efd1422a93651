"""What a test can have each rank do before it trains."""

from functools import partial

import torch
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

from slurmtune_trainer.engine import engine
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.micro_batches import CPU_TOKEN_BUDGET
from slurmtune_trainer.modeling import device
from slurmtune_trainer.planning import plan
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.stages import train
from slurmtune_trainer.training import layout
from slurmtune_trainer.training.distributed import ProcessGroup
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.trainer import Trainer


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


def in_chunks():
    """The LM head gets two tokens of the tiny model at a time."""
    engine.LOGITS_AT_ONCE = 1000


def wants_a_kernel_that_it_lacks():
    real = plan.optimizations_for
    plan.optimizations_for = lambda unsupported, _, **options: real(unsupported, "bf16 gpu", **options)
    real_set_layout = MicroBatchRunner.set_layout

    def set_layout(runner, layout):
        used = runner.engine.optimizations  # none before the parity check
        assert not used or {"packing", "flashAttention"} & set(used) == {"packing"}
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


def on_mesh(mesh, gradients, token_budget=10**4, checkpointed_share=0, selective=False):
    """Trains with that layout, and saves each step's whole gradients, after clipping, in the folder `gradients`."""
    train.layout_of = lambda *_: Layout(mesh, token_budget, checkpointed_share, selective)
    real = Trainer.train_step

    def train_step(trainer, samples):
        real(trainer, samples)
        found = {name: weight.grad for name, weight in trainer.runner.model.named_parameters() if weight.requires_grad}
        whole = {name: part.full_tensor() if isinstance(part, DTensor) else part for name, part in found.items()}
        if trainer.runner.group.is_main:
            gradients.mkdir(exist_ok=True)
            torch.save(whole, gradients / f"{trainer.step}.pt")

    Trainer.train_step = train_step


def on_mesh_in_bf16(*arguments):
    on_mesh(*arguments)
    in_bf16()


def compiled_on_mesh(*arguments, **layout):
    on_mesh(*arguments, **layout)
    torch.compile = partial(torch.compile, backend="aot_eager")
    real = train.check_parity

    def check_with_compiling(engine, wanted, *others, **options):
        assert real(engine, [*wanted, "compiledLayers"], *others, **options) == {}
        configure = engine.configure
        engine.configure = lambda used, *rest, **more: configure(used and [*used, "compiledLayers"], *rest, **more)
        return {}

    train.check_parity = check_with_compiling


def checkpoints_over_gloo():
    """On GPUs the default group is NCCL's, so a checkpoint must not use it."""

    def checked(real, *arguments, process_group, **options):
        assert process_group not in (None, torch.distributed.group.WORLD)
        assert torch.distributed.get_backend(process_group) == "gloo"
        return real(*arguments, process_group=process_group, **options)

    checkpoint.save, checkpoint.load = partial(checked, checkpoint.save), partial(checked, checkpoint.load)


def short_of_memory_in_the_check():
    """Once, with optimizations on. Unsharded, only on the last rank."""
    real = Engine.forward

    def forward(engine, *arguments):
        is_sharded = any(isinstance(weight, DTensor) for weight in engine.model.parameters())
        if engine.optimizations and (is_sharded or torch.distributed.get_rank()):
            Engine.forward = real
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(engine, *arguments)

    Engine.forward = forward


def short_of_memory_in_the_optimizer():
    def before_step(optimizer, *_):
        if not isinstance(optimizer.param_groups[0]["params"][0], DTensor):
            raise torch.OutOfMemoryError("CUDA out of memory")

    register_optimizer_step_pre_hook(before_step)


def short_of_memory_on_loading():
    real = AutoModelForCausalLM.from_pretrained

    def from_pretrained(*arguments, **options):
        if "distributed_config" not in options:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments, **options)

    AutoModelForCausalLM.from_pretrained = from_pretrained
