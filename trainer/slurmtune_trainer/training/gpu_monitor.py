"""Monitors GPU utilization and power through NVML, and warns of idle GPUs and of a straggler rank."""

import logging
import os
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from slurmtune_api.results import Progress, Usage
from slurmtune_trainer.training.distributed import ProcessGroup

log = logging.getLogger(__name__)
_SAMPLE_SECONDS, _READING_SECONDS = 0.5, 10
_READINGS_PER_WARNING = 12  # two minutes or more, so that no save or single slow step raises one
_IDLE_BELOW, _STRAGGLER_ABOVE = 0.5, 1.3


class RankStats(NamedTuple):
    """One rank's reading, which covers the time since its last one."""

    node: str
    working_seconds: float
    """Without the time spent waiting for other ranks."""
    tokens: int
    utilisation: float | None
    watts: float | None


class GpuMonitor:
    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._node = group, os.getenv("SLURMD_NODENAME") or socket.gethostname()
        self._samples: deque[tuple[float, float]] = deque()
        self._recent: deque[list[RankStats]] = deque(maxlen=_READINGS_PER_WARNING)
        self._history: list[tuple[float, float, float]] = []  # seconds, utilisation and watts of each reading
        self._read_at, self._waited, self._tokens = time.monotonic(), group.waited_seconds, 0
        self._closed = threading.Event()
        self._warning: str | None = None
        if group.device.type == "cuda":
            threading.Thread(target=self._sample, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        device = self._group.device
        try:
            while not self._closed.wait(_SAMPLE_SECONDS):
                self._samples.append((torch.cuda.utilization(device) / 100, torch.cuda.power_draw(device) / 1000))
        except Exception as error:  # such as on a MIG slice
            log.warning("NVML gives no utilisation or power here: %s", error)

    def is_due(self) -> bool:
        return time.monotonic() - self._read_at >= _READING_SECONDS

    def read(self, tokens_computed: int) -> None:
        """Every rank calls this."""
        now, waited = time.monotonic(), self._group.waited_seconds
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        seconds = now - self._read_at
        working = seconds - (waited - self._waited)
        utilisation, watts = (_mean(sample[part] for sample in samples) for part in (0, 1))
        own = RankStats(self._node, working, tokens_computed - self._tokens, utilisation, watts)
        self._read_at, self._waited, self._tokens = now, waited, tokens_computed
        self._recent.append(readings := self._group.all_gather(own))
        if totals := _totals(readings):
            self._history.append((seconds, *totals))
        before, self._warning = self._warning, warning(self._recent)
        if self._warning and not before and self._group.is_main:
            log.warning("%s", self._warning)

    def add_to_progress(self, progress: Progress) -> Progress:
        if self._history:
            _, utilisation, watts = self._history[-1]
            progress.gpu_utilization, progress.power_watts = round(utilisation, 2), round(watts)
        progress.warning = self._warning
        return progress

    def add_to_usage(self, usage: Usage) -> Usage:
        if self._history:
            seconds, utilisations, watts = zip(*self._history, strict=True)
            usage.gpu_utilization = round(statistics.fmean(utilisations, seconds), 2)
            usage.power_watts = round(statistics.fmean(watts, seconds))
        return usage


def warning(recent: Sequence[Sequence[RankStats]]) -> str | None:
    """From each reading of each rank. A straggler comes first, since it leaves the others idle."""
    if len(recent) < _READINGS_PER_WARNING:
        return None
    ranks = list(zip(*recent, strict=True))
    seconds = [sum(reading.working_seconds for reading in own) for own in ranks]
    tokens = [sum(reading.tokens for reading in own) for own in ranks]
    per_token = {rank: seconds[rank] / count for rank, count in enumerate(tokens) if count}
    busiest = seconds.index(max(seconds))
    if busiest in per_token and (others := [rank for rank in per_token if rank != busiest]):
        slower = per_token[busiest] / statistics.median(per_token[rank] for rank in others)
        longer = seconds[busiest] / statistics.median(seconds[rank] for rank in others)
        if min(slower, longer) > _STRAGGLER_ABOVE:
            return (
                f"Rank {busiest} on {ranks[busiest][0].node} takes {slower:.1f} times as long per token as the others, "
                "which wait for it. If it lasts, add the node to scheduling.exclude."
            )
    means = [_mean(reading.utilisation for reading in own) for own in ranks]
    if idle := [mean for mean in means if mean is not None and mean < _IDLE_BELOW]:
        return (
            f"{len(idle)} of {len(ranks)} GPUs are busy only {statistics.fmean(idle):.0%} of the time. "
            "Raise training.batchSize, or ask for fewer GPUs."
        )
    return None


def _totals(readings: Sequence[RankStats]) -> tuple[float, float] | None:
    """The mean utilisation and the summed power, where every rank has a sample."""
    known = [(one.utilisation, one.watts) for one in readings if one.utilisation is not None and one.watts is not None]
    if len(known) < len(readings):
        return None
    return statistics.fmean(share for share, _ in known), sum(watts for _, watts in known)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
