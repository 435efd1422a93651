"""Runs that wait for the same thing look again less often the more of them there are."""

from collections import Counter

from slurmtune_operator.ports import Key

_LOOKS_PER_SECOND = 10


class Crowds:
    def __init__(self) -> None:
        self._reasons: dict[Key, str] = {}
        self._sizes: Counter[tuple[str, str]] = Counter()

    def leave(self, key: Key) -> None:
        if key in self._reasons:
            self._sizes[key.namespace, self._reasons.pop(key)] -= 1

    def join(self, key: Key, reason: str, seconds: float) -> float:
        """In how many seconds that key should look again."""
        self.leave(key)
        self._reasons[key] = reason
        self._sizes[key.namespace, reason] += 1
        return max(seconds, self._sizes[key.namespace, reason] / _LOOKS_PER_SECOND)
