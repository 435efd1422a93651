import threading
from types import SimpleNamespace

import pytest
import torch

from slurmtune_api.results import Progress, Usage
from slurmtune_trainer.training import gpu_monitor
from slurmtune_trainer.training.gpu_monitor import GpuMonitor, RankStats, warning

WARNINGS = {
    "all is well": ([(10, 100, 0.98), (9, 100, 0.95)], None),
    "one rank is slow": ([(5, 100, 0.99), (10, 100, 0.99), (5, 100, 0.4)], "Rank 1 on node-1 takes 2.0 times as long"),
    "one rank has the long rows": ([(10, 200, 0.99), (5, 100, 0.99)], None),
    "one rank has few tokens": ([(10, 100, 0.99), (9, 10, 0.99)], None),
    "more GPUs than rows": ([(10, 100, 0.9), (0.1, 0, 0.02)], "1 of 2 GPUs are busy only 2% of the time"),
    "the host is too slow": ([(10, 100, 0.3)], "1 of 1 GPUs are busy only 30%"),
    "no NVML": ([(10, 100, None)], None),
}


@pytest.mark.parametrize(("ranks", "said"), WARNINGS.values(), ids=WARNINGS)
def test_warnings(ranks, said):
    readings = [RankStats(f"node-{rank}", *own, 500) for rank, own in enumerate(ranks)]
    found = warning([readings] * 12)
    assert found.startswith(said) if said else found is None
    assert warning([readings] * 11) is None


def two_gpus():
    return SimpleNamespace(
        device=torch.device("cuda", 0), waited_seconds=0, is_main=True, all_gather=lambda own: [own] * 2
    )


def test_utilisation_is_a_mean_over_gpus_and_power_a_sum(monkeypatch):
    """NVML needs a GPU, so torch's two calls of it are stand-ins."""
    samples = threading.Semaphore(0)
    monkeypatch.setattr(gpu_monitor, "_SAMPLE_SECONDS", 0.001)
    monkeypatch.setattr(torch.cuda, "utilization", lambda _: samples.release() or 93)
    monkeypatch.setattr(torch.cuda, "power_draw", lambda _: 612_400)
    watched = GpuMonitor(two_gpus())
    assert samples.acquire(timeout=60) and samples.acquire(timeout=60)
    watched.read(100)
    watched.close()
    for shown in (
        watched.add_to_progress(Progress()),
        watched.add_to_usage(Usage(first_step_at=0, last_step_at=1, step_seconds=1)),
    ):
        assert (shown.gpu_utilization, shown.power_watts) == (0.93, 1225)


def test_a_gpu_without_nvml_shows_neither(monkeypatch, caplog):
    monkeypatch.setattr(gpu_monitor, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "utilization", lambda _: 1 / 0)
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    watched = GpuMonitor(two_gpus())
    watched.read(100)
    assert watched.add_to_progress(Progress()) == Progress()
    assert "NVML gives no utilisation" in caplog.text
