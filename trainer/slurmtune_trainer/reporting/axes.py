"""Axes with round ticks. Standard library only, since a sweep's page is made with no trainer installed."""

import math
from collections.abc import Collection
from dataclasses import dataclass


def round_unit(span: float) -> float:
    """1, 2 or 5 times a power of ten, that cuts the span into at most six parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next((factor * power for factor in (1, 2, 5) if span <= 6 * factor * power), 10 * power)


@dataclass(frozen=True)
class YAxis:
    """A vertical axis, in percent from the top."""

    unit: float
    lowest: int
    highest: int

    @classmethod
    def around(cls, values: Collection[float]) -> "YAxis":
        low, high = min(values), max(values)
        unit = round_unit(next(span for span in (high - low, abs(high) / 10, 1) if span > 1e-9))
        lowest = math.floor(low / unit)
        return cls(unit, lowest, max(math.ceil(high / unit), lowest + 1))

    def of(self, value: float) -> float:
        return round(100 * (self.highest - value / self.unit) / (self.highest - self.lowest), 2)

    @property
    def ticks(self) -> dict[str, float]:
        return {f"{count * self.unit:g}": self.of(count * self.unit) for count in range(self.lowest, self.highest + 1)}
