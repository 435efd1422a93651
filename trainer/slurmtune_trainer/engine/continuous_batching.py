"""Continuous batching: as a prompt's samples end, its slot in the KV cache goes to a waiting prompt.

Each turn is either a prefill, which packs new prompts and gives each sample its first token, or a few decode steps,
which give every running sample that many more.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy

from slurmtune_trainer.engine.cache_size import CacheBudget, lanes_for, slot_entries
from slurmtune_trainer.engine.decode_step import NOBODY, PROMPT, DecodeStep, StepInputs
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.graphs import Recorder
from slurmtune_trainer.engine.kv_cache import CacheShape, KvCache
from slurmtune_trainer.engine.packing import ForwardRequest
from slurmtune_trainer.engine.sampling import Sampling, draws, next_tokens, strategy_of
from slurmtune_trainer.modeling.device import to_device

Heartbeat = Callable[[], None]  # tells the launcher's watchdog that this rank is alive. It may raise, to abandon work
_REFILL_SHARE = 0.75  # refill once at most this share of the slots is busy, to prefill several prompts together
_STEPS_AT_ONCE = 8  # on a GPU, before the host looks which rows have ended
_MIN_ENTRIES, _MIN_SLOTS, _MIN_ROWS = 256, 4, 16  # of a bucket


@dataclass
class GenerationRequest:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = field(default_factory=list)
    is_complete: Callable[[list[int]], bool] | None = None
    """Whether an answer may end here without a stop token, as at a stop string."""
    sampling: Sampling | None = None
    """None is greedy."""
    logprobs: list[float] = field(default_factory=list)
    """Of each token of the answer, at the sampling's temperature."""

    def add(self, token: int, logprob: float, stops: list[int]) -> bool:
        """Returns whether the answer ends with this token."""
        self.answer.append(token)
        self.logprobs.append(logprob)
        return token in stops or self.remaining <= 0 or bool(self.is_complete and self.is_complete(self.answer))

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.answer)


Group = list[GenerationRequest]  # they share a slot, so they have one prompt, and one answer so far


def grouped(requests: list[GenerationRequest], max_lanes: int) -> list[Group]:
    """All slots are of one size, so a prompt that is there more often than is usual takes several."""
    by_prompt: dict[tuple[int, ...], Group] = defaultdict(list)
    for request in requests:
        by_prompt[tuple(request.prompt)].append(request)
    lanes = min(lanes_for(statistics.median_high(map(len, by_prompt.values()))), max_lanes)
    return [same[first : first + lanes] for same in by_prompt.values() for first in range(0, len(same), lanes)]


def entries_for(group: Group) -> int:
    return slot_entries(len(group[0].prompt) + len(group[0].answer), sum(request.remaining for request in group))


class _Slot:
    def __init__(self, group: Group, index: int) -> None:
        self.index = index
        self.tokens = numpy.array(group[0].prompt + group[0].answer)
        self.used = len(self.tokens)
        self.entries = numpy.full((2, entries_for(group)), NOBODY, numpy.int32)
        """As in `StepInputs`."""
        self.entries[0, : self.used], self.entries[1, : self.used] = range(self.used), PROMPT
        self.rows = [_Row(request, self.used, owner) for owner, request in enumerate(group)]


@dataclass(eq=False)
class _Row:
    request: GenerationRequest
    position: int
    """That of the newest token, which is not in the KV cache yet."""
    owner: int
    has_ended: bool = False


class Decoder:
    """The running requests and their cache. It is made for one use: a graph must not outlive the weights' places."""

    def __init__(
        self,
        engine: Engine,
        stops: list[int],
        budget: CacheBudget,
        *,
        max_slots: int,
        lanes: int = 1,
        record: Recorder | None = None,
    ) -> None:
        """`lanes` is the size of the largest group. With `record`, steps are padded to a few shapes, and replayed."""
        self._engine, self._stops, self._budget, self._record = engine, stops, budget, record
        self._max_slots, self._lanes = max_slots, lanes
        self._steps_at_once = _STEPS_AT_ONCE if record or engine.model.device.type == "cuda" else 1
        self._cache = KvCache()
        self._slots: list[_Slot] = []
        self._rows: list[_Row] = []
        self._step: DecodeStep | None = None
        self.peak_slots = 0

    def answer(self, groups: list[Group], token_budget: int, heartbeat: Heartbeat) -> Iterator[GenerationRequest]:
        """Yields each request as it ends."""
        # A decode step costs as much as its longest slot, so similar lengths run together, the longest first.
        waiting = sorted(groups, key=entries_for)
        while waiting or self._rows:
            heartbeat()
            capacity = self._capacity(entries_for(waiting[-1])) if waiting else 0
            if waiting and len(self._slots) <= _REFILL_SHARE * capacity:
                new = [waiting.pop() for _ in range(min(capacity - len(self._slots), len(waiting)))]
                yield from self.prefill(new, token_budget, heartbeat)
            else:
                yield from self.decode()

    def prefill(self, groups: list[Group], token_budget: int, heartbeat: Heartbeat) -> list[GenerationRequest]:
        """Starts these, or goes on with their answers. A pack has `token_budget` tokens. Returns those that ended."""
        engine, new = self._engine, [_Slot(group, index) for index, group in enumerate(groups, len(self._slots))]
        self._slots += new
        self.peak_slots = max(self.peak_slots, len(self._slots))
        self._reserve(max(slot.used for slot in self._slots))
        requests = [ForwardRequest(slot.tokens, numpy.array([slot.used - 1])) for slot in new]
        schedule = engine.schedule([[request] for request in requests], token_budget)
        prefix = engine.prefill_prefix(schedule.prefix_tokens)
        for batch in schedule.batches:
            heartbeat()
            packed, slots = [requests[index] for index in batch], [new[index] for index in batch]
            rows = [row for slot in slots for row in slot.rows]
            prompts = [index for index, slot in enumerate(slots) for _ in slot.rows]
            fill = partial(self._cache.fill, [slot.index for slot in slots], engine.pack(packed, prefix))
            fill_states = partial(self._cache.fill_states, [len(self._rows) + n for n in range(len(rows))], prompts)
            logits = engine.logits(packed, prefix, fill, fill_states)[prompts]
            samplings = [row.request.sampling for row in rows]
            drawn = to_device(draws(samplings, [len(row.request.answer) for row in rows]), logits.device)
            tokens, logprobs = next_tokens(logits, drawn, strategy_of(samplings))
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.has_ended = row.request.add(token, logprob, self._stops)
            self._rows += rows
        return self._retire()

    def decode(self) -> list[GenerationRequest]:
        """Returns those that ended. What a row writes after its end is dropped, and none runs past its limit."""
        steps = min(self._steps_at_once, *(row.request.remaining for row in self._rows))
        inputs, strategy = self._inputs(steps), strategy_of([row.request.sampling for row in self._rows])
        if not (self._step and self._step.fits(inputs, strategy)):
            self._step = DecodeStep(self._engine, self._cache, inputs, strategy, self._record)
        for outputs in self._step.run(inputs, steps):
            for row, (token, logprob) in zip(self._rows, outputs, strict=False):  # the rest is padding
                row.position += 1
                row.has_ended = row.has_ended or row.request.add(int(token), logprob, self._stops)
        return self._retire()

    def _capacity(self, entries: int = 0) -> int:
        """How many slots there may be, if one more has this many entries."""
        longest = max([entries, *(slot.entries.shape[1] for slot in self._slots)])
        return min(self._budget.slots(longest, self._lanes), self._max_slots)

    def _reserve(self, entries: int) -> None:
        """The cache grows with the answers, since most end far short of their limit."""
        if len(self._slots) > self._cache.shape.slots or entries > self._cache.shape.entries:
            slots = max(min(_bucket(len(self._slots), _MIN_SLOTS), self._capacity()), len(self._slots))
            longest = max(slot.entries.shape[1] for slot in self._slots)
            self._step = None  # its graph points into the old cache
            self._cache.resize(CacheShape(slots, min(_bucket(entries, _MIN_ENTRIES), longest), slots * self._lanes))

    def _inputs(self, steps: int) -> StepInputs:
        # One entry more, which is where the rows of padding write.
        slots, entries = len(self._slots), max(slot.used + steps * len(slot.rows) for slot in self._slots) + 1
        rows, lanes = len(self._rows), max(len(slot.rows) for slot in self._slots)
        self._reserve(entries)
        if self._record:
            shape, lanes = self._cache.shape, self._lanes
            slots, rows = min(_doubled(slots, _MIN_SLOTS), shape.slots), min(_doubled(rows, _MIN_ROWS), shape.rows)
            entries = min(_bucket(entries, _MIN_ENTRIES), shape.entries)

        indexes = {row: index for index, row in enumerate(self._rows)}
        table = numpy.tile([[0], [0], [0], [0], [0], [0], [entries - 1]], rows)
        grid, keys = numpy.zeros((slots, lanes), numpy.int64), numpy.full((2, slots, entries), NOBODY, numpy.int32)
        for slot in self._slots:
            first, stride = slot.used, len(slot.rows)
            slot.used += steps * stride
            for lane, row in enumerate(slot.rows):
                token, own = row.request.answer[-1], slice(first + lane, slot.used, stride)
                table[:, indexes[row]] = token, row.position, row.owner, stride, slot.index, lane, first + lane
                slot.entries[0, own], slot.entries[1, own] = range(row.position, row.position + steps), row.owner
                grid[slot.index, lane] = indexes[row]
            keys[:, slot.index, : slot.used] = slot.entries[:, : slot.used]

        padding = rows - len(self._rows)
        samplings = [row.request.sampling for row in self._rows] + [None] * padding
        written = [len(row.request.answer) for row in self._rows] + [0] * padding
        drawn = [draws(samplings, [count + step for count in written]) for step in range(self._steps_at_once)]
        return StepInputs(table, grid, keys, numpy.stack(drawn))

    def _retire(self) -> list[GenerationRequest]:
        """The last row and the last slot fill each gap, so that a step works on the start of the cache."""
        ended = [row.request for row in self._rows if row.has_ended]
        for index, row in reversed(list(enumerate(self._rows))):
            if row.has_ended and (last_row := self._rows.pop()) is not row:
                self._cache.move_row(len(self._rows), index)
                self._rows[index] = last_row
        for slot in self._slots[::-1]:
            slot.rows = [row for row in slot.rows if not row.has_ended]
            if not slot.rows and (last := self._slots.pop()) is not slot:
                self._cache.move_slot(last.index, slot.index, last.used)
                self._slots[slot.index], last.index = last, slot.index
        return ended


def _doubled(count: int, least: int) -> int:
    return max(1 << (count - 1).bit_length(), least)


def _bucket(count: int, least: int) -> int:
    """The next of 4, 6, 8, 12, 16, 24 and so on."""
    power = _doubled(count, least)
    return power * 3 // 4 if least < power and count <= power * 3 // 4 else power
