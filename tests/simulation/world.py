"""Time, chance, and the points at which the operator can be interrupted."""

import random
from datetime import UTC, datetime, timedelta


class Turn:
    """Awaited before and after each effect. There the history may run something else, or kill the operator."""

    def __await__(self):
        yield


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seconds = 0
        self.stormy = True

    def now(self):
        return self.time(self.seconds)

    @staticmethod
    def time(seconds):
        return None if seconds is None else datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)

    def mishap(self, chance):
        return self.stormy and self.random.random() < chance
