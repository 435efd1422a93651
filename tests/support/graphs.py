"""A CUDA graph's rules, on a CPU: what was recorded is run again on the same tensors, and no Python of the step is."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slurmtune_trainer.engine.graphs import CaptureError

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _NoReads(TorchFunctionMode):
    """These never reach the dispatcher on a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "__array__", "tensor", "new_tensor"):
            raise CaptureError(f"{function.__name__} copies between the host and the GPU")
        return function(*args, **kwargs or {})


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operator._schema
        indexes = "index" in schema.name and any(getattr(one, "dtype", 0) == torch.bool for one in tree_leaves(args[1]))
        is_fill = schema.name == "aten::index_put_" and args[2].dim() == 0  # which becomes masked_fill_
        if (indexes and not is_fill) or (_WAITS & set(operator.tags) and schema.name != "aten::index"):
            raise CaptureError(f"{operator} waits for the GPU")
        given = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        written = [given[one.name] for one in schema.arguments if one.alias_info and one.alias_info.is_write]
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        outputs = operator(*args, **kwargs)
        if not operator.is_view:
            self.calls.append((operator, args, kwargs, outputs))
        return outputs


def record_on_a_cpu(step, *, strict=False):
    step()
    with _NoReads(), _Capture() as capture:
        step()
    for tensor, before in reversed(capture.overwritten):  # a capture computes nothing
        tensor.copy_(before)
    calls = capture.calls

    def replay():
        for operator, args, kwargs, outputs in calls:
            for kept, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

    return replay
