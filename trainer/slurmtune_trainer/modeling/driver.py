"""Which build of torch fits a node's NVIDIA driver and GPUs."""

from dataclasses import dataclass

from slurmtune_api.exits import Exit
from slurmtune_api.runtime import Runtime
from slurmtune_trainer.core.errors import StageError

_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
# The lowest and highest compute capability of each value of runtime.managed.cuda, in the order of preference.
_CAPABILITIES = {"13.0": ((7, 5), (12, 9)), "12.6": ((5, 0), (9, 0)), "12.9": ((7, 5), (12, 9))}
_VLLM_CUDA = "13.0"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    driver: str

    def has_driver_for(self, cuda: str) -> bool:
        return int(self.driver.partition(".")[0]) >= _oldest_driver(cuda)


def find_gpu() -> Gpu | None:
    """Through NVML, which answers under any driver."""
    try:
        import pynvml  # type: ignore[import-untyped]
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return Gpu(pynvml.nvmlDeviceGetName(handle), (major, minor), pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def explain_cuda_failure(error: Exception, cuda: str, runtime: Runtime) -> StageError | None:
    """Why torch's build for `cuda` could not start. None for any other cause, which may well be the node's."""
    gpu = find_gpu()
    if "no kernel image" in str(error):
        reason, cause = "GpuNotSupported", f"has no kernels for the {gpu.name if gpu else 'GPU'}"
    elif "driver on your system is too old" in str(error) or (gpu and not gpu.has_driver_for(cuda)):
        found = f"has {gpu.driver}" if gpu else "has an older one"
        reason, cause = "DriverTooOld", f"needs NVIDIA's driver {_oldest_driver(cuda)} or later, and the node {found}"
    else:
        return None
    return StageError(Exit.NO_GPU, f"torch for CUDA {cuda} {cause}. {_advice(gpu, cuda, runtime)}", reason=reason)


def explain_vllm_failure(runtime: Runtime) -> StageError | None:
    """The vLLM that prepare installs brings its own torch, whatever runtime.managed.cuda says."""
    if runtime.vllm_python or not (gpu := find_gpu()) or gpu.has_driver_for(_VLLM_CUDA):
        return None
    return StageError(
        Exit.NO_GPU,
        f"vLLM for CUDA {_VLLM_CUDA} needs NVIDIA's driver {_oldest_driver(_VLLM_CUDA)} or later, and the node has "
        f"{gpu.driver}. Name a build for CUDA 12 in the profile's runtime.vllmPython, or set engine to transformers.",
        reason="DriverTooOld",
    )


def _advice(gpu: Gpu | None, failed: str, runtime: Runtime) -> str:
    for cuda, (lowest, highest) in _CAPABILITIES.items():
        if gpu and cuda != failed and gpu.has_driver_for(cuda) and lowest <= gpu.capability <= highest:
            if runtime.python or runtime.image:
                return f"Install torch's build for CUDA {cuda} in the profile's runtime."
            return f'Set runtime.managed.cuda to "{cuda}" in the profile.'
    return "Upgrade the driver, or name a Python whose torch fits in the profile's runtime.python."


def _oldest_driver(cuda: str) -> int:
    return _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)
