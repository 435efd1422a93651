"""The peak memory of a real training step at full size, on fake tensors, which have shapes and take no memory."""

import weakref
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import distributed
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.distributed.expert_parallel import AllToAllEP
from transformers.initialization import no_init_weights

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.modeling import lora
from slurmtune_trainer.modeling.loading import from_config, read_config
from slurmtune_trainer.planning.fake_gpu import fake_gpu, traceable_optimizations
from slurmtune_trainer.planning.mixtures import balancing_of
from slurmtune_trainer.tasks.base import Sample, task_for
from slurmtune_trainer.training import layout as training_layout
from slurmtune_trainer.training import micro_batch_runner
from slurmtune_trainer.training.trainer import Trainer
from support.engines import one_rank

_CPU = torch.device("cpu")


def traced_peak(inputs, layout):
    """The bytes of live tensors on one rank, in a step of full micro-batches after the optimizer has its state."""
    longest, answer = inputs.sizes.longest, inputs.sizes.longest_answer
    # Under FSDP only the second micro-batch finds gradients in memory.
    count = max(layout.token_budget // longest, 1) * (2 if layout.mesh.is_sharded else 1)
    trained = [False] * (longest - answer) + [True] * answer
    samples = [Sample([TokenSequence([row] * longest, trained)]) for row in range(count)]
    with _fake_ranks(layout.mesh.world_size), fake_gpu(), _LiveBytes() as live:
        prepared = SimpleNamespace(
            **dict(inputs), start=SimpleNamespace(model=inputs.recipe.model.source, adapter=None)
        )
        with _without_weights():
            model = training_layout.trainable_model(prepared, layout, _CPU, 0)
        with closing(Engine(model)) as engine, mock.patch.object(micro_batch_runner, "has_bf16", lambda _: True):
            engine.configure(traceable_optimizations(inputs.shape.unsupported, adapter=inputs.recipe.tuning != "full"))
            runner = micro_batch_runner.MicroBatchRunner(engine, layout, one_rank(_CPU), lambda: None)
            trainer = Trainer(runner, task_for(inputs.recipe), 2, balancing_of(inputs.shape))
            trainer.state_dict()
            live.restart_peak()
            trainer.train_step(samples)
    return live.peak


@contextmanager
def _without_weights():
    def swap(weight, converted):  # Module.to swaps fake tensors, which torch then refuses
        weight.data = converted.data

    with (
        mock.patch.object(training_layout, "load_base", _load_base),
        mock.patch.object(lora, "if_untrained", return_value=None),
        mock.patch.object(torch.utils, "swap_tensors", swap),
    ):
        yield


def _load_base(folder, recipe, _, dtype=torch.bfloat16, distributed_config=None, **__):
    """As from_pretrained builds and shards a model, with no weights to read."""
    with no_init_weights():
        model = from_config(read_config(folder, recipe), recipe, dtype)
    with unset_fake_temporarily():
        config, _, meshes = model.prepare_distribute_model(distributed_config)
    model = model.maybe_distribute_model(model, config, meshes)
    model.tie_weights()
    return model


@contextmanager
def _fake_ranks(world_size):
    """This process is rank 0, and collectives move nothing. Every rank's experts get as many tokens."""
    if world_size == 1:
        yield
        return
    import torch.distributed._tools.fake_collectives  # noqa: F401

    dispatch, concatenate = AllToAllEP._dispatch_tokens, DeviceMesh._concatenate

    def dispatch_evenly(self, hidden, chosen, weights):
        sizes = [[chosen.numel() // self.ep_mesh.size()] * self.ep_mesh.size()] * 2
        with mock.patch.object(FakeTensor, "tolist", lambda _: sizes):
            return dispatch(self, hidden, chosen, weights)

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        with (
            mock.patch.object(AllToAllEP, "_dispatch_tokens", dispatch_evenly),
            mock.patch.object(DeviceMesh, "_concatenate", unset_fake_temporarily()(concatenate)),
        ):
            yield
    finally:
        distributed.destroy_process_group()


class _LiveBytes(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed, or until FSDP resizes it."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._sizes, self._patches, self._paused = {}, ExitStack(), False

    def restart_peak(self):
        self.peak = self.now

    def __enter__(self):
        resize, propagate = torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def counted_resize(storage, size):
            resize(storage, size)
            self._count(storage)

        def uncounted_propagate(*arguments):  # DTensor tries each operation on tensors of the whole size
            with mock.patch.object(self, "_paused", True):
                return propagate(*arguments)

        enter = self._patches.enter_context
        enter(mock.patch.object(torch.UntypedStorage, "resize_", counted_resize))
        enter(mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted_propagate))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local shards
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            return 1.0  # the loss, and the gradient's norm
        result = func(*args, **kwargs or {})
        for tensor in () if self._paused else tree_leaves(result):
            if isinstance(tensor, FakeTensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _free(self, key):
        self.now -= self._sizes.pop(key)
