"""The optimization decodeGraph: a GPU replays a decode step's thousands of small kernels as one CUDA graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from slurmtune_trainer.core.errors import first_line

Work = Callable[[], None]
Recorder = Callable[[Work], Work]


class CaptureError(RuntimeError):
    """The step cannot be a graph. It may have run in part."""


def record(step: Work, *, strict: bool = False) -> Work:
    """Runs `step` once, and returns what runs the same kernels on the same memory again.

    With `strict`, a wait for the GPU raises before it can spoil a capture. That switch holds for all threads, so it is
    for the check at start-up.
    """
    cuda: Any = torch.cuda
    current, side, mode = cuda.current_stream(), _side_stream(cuda.current_device()), cuda.get_sync_debug_mode()
    side.wait_stream(current)
    try:
        with cuda.stream(side):
            cuda.set_sync_debug_mode("error" if strict else mode)
            step()  # libraries set themselves up at their first call, which a capture does not allow
            cuda.set_sync_debug_mode(mode)
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            with cuda.graph(graph := cuda.CUDAGraph(), stream=side, capture_error_mode="thread_local"):
                step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(first_line(error)) from error
    finally:
        cuda.set_sync_debug_mode(mode)
        current.wait_stream(side)
    replay: Work = graph.replay
    return replay


@cache
def _side_stream(device: int) -> Any:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
