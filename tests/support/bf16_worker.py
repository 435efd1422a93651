"""The self-test's worker on a CPU that computes as a GPU would: in bf16, and through torch's `varlen_attn`."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch


@contextmanager
def as_on_a_gpu():
    with ExitStack() as stack:
        stack.enter_context(patch("slurmtune_trainer.modeling.device.has_bf16", lambda _: True))
        from slurmtune_trainer.engine.optimizations import optimizations_for
        from support.engines import flash_kernels_on_a_cpu
        from support.graphs import record_on_a_cpu

        def for_a_gpu(unsupported, _, **options):
            return optimizations_for({"linearAttention": "it needs Triton", **unsupported}, "bf16 gpu", **options)

        stack.enter_context(flash_kernels_on_a_cpu())
        stack.enter_context(patch("slurmtune_trainer.engine.graphs.record", record_on_a_cpu))
        # The same graphs and guards. Tracing their backward pass and building their C++ takes minutes.
        stack.enter_context(patch.object(torch, "compile", partial(torch.compile, backend="eager")))
        for module in ("planning.plan", "metrics.evaluator", "stages.selftest.parity"):
            stack.enter_context(patch(f"slurmtune_trainer.{module}.optimizations_for", for_a_gpu))
        yield


if __name__ == "__main__":
    with as_on_a_gpu():
        from slurmtune_trainer.stages.selftest.worker import main

        main()
