"""Runs the sampler for the transformers engine, in a thread of its own. A request joins its model's running batch.

Each served model has a batch, and they take turns, since an adapter is switched for a whole forward pass.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.engine import generation
from slurmtune_trainer.engine.continuous_batching import Decoder, GenerationRequest, entries_for
from slurmtune_trainer.engine.graphs import CaptureError
from slurmtune_trainer.engine.sampling import Sampling
from slurmtune_trainer.serving.catalog import Catalog
from slurmtune_trainer.serving.chat_codec import ApiRequest, ChatCodec
from slurmtune_trainer.serving.served_models import ServedModels

log = logging.getLogger(__name__)
_GREEDY_BELOW = 1e-3  # below this, sampling would equal greedy decoding anyway
_MAX_REQUESTS = 32  # at once. More would slow each stream, so the others wait
_DECODES_PER_TURN = 8  # while several models run, since switching adapters takes about as long as one
Event = int | Exception | None  # a token, or the answer's end


class _Stream:
    """One request, on its way from the sampler's thread to the event loop."""

    def __init__(self, codec: ChatCodec, prompt: list[int], limit: int, sampling: Sampling | None) -> None:
        self.codec, self.is_closed, self.events = codec, False, asyncio.Queue[Event]()
        self.request = GenerationRequest(prompt, limit, is_complete=lambda _: self.is_closed, sampling=sampling)
        self.entries = entries_for([self.request])
        self._loop, self._sent = asyncio.get_running_loop(), 0

    def flush(self) -> None:
        for token, logprob in zip(self.request.answer[self._sent :], self.request.logprobs[self._sent :], strict=True):
            self._send(token if logprob <= 0 else FloatingPointError("the model's logits are not numbers"))
            self._sent += 1

    def end(self, error: Exception | None = None) -> None:
        self.flush()
        self._send(error)

    def _send(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class _Batch(NamedTuple):
    decoder: Decoder
    streams: list[_Stream]


class TokenStreamer:
    def __init__(self, catalog: Catalog, spec: JobSpec) -> None:
        self._models = ServedModels(catalog, spec)
        self.max_length, self.stops, self._engine = self._models.max_length, self._models.stops, self._models.engine
        self._budget, self._prefill_tokens = (
            generation.cache_budget(self._engine),
            generation.prefill_budget(self._engine),
        )
        self._waiting: deque[_Stream] = deque()
        self._batches: dict[str, _Batch] = {}
        """By the model's name, in the order of their turns."""
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))

    async def tokens(self, codec: ChatCodec, prompt: list[int], limit: int, request: ApiRequest) -> AsyncGenerator[int]:
        """Closing this generator stops generation, and frees its place for the next request."""
        sampling = None
        if min(request.temperature, request.top_p) > _GREEDY_BELOW:
            seed = secrets.randbits(63) if request.seed is None else request.seed
            sampling = Sampling(request.temperature, (seed,), request.top_p)
        self._waiting.append(stream := _Stream(codec, prompt, limit, sampling))
        self._thread.submit(self._drain)
        try:
            while (event := await stream.events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            stream.is_closed = True

    def _drain(self) -> None:
        with torch.no_grad():
            while self._waiting or self._batches:
                if "packing" not in self._engine.optimizations:
                    self._finish(self._waiting.popleft(), self._padded)
                    continue
                self._admit()
                for name in list(self._batches):
                    self._take_turn(name)

    def _admit(self) -> None:
        """In the order of arrival, while the cache has room for each request to reach its limit."""
        while self._waiting:
            first, running = self._waiting[0], [one for batch in self._batches.values() for one in batch.streams]
            capacity = self._budget.slots(max(one.entries for one in (first, *running)), lanes=1)
            if len(running) >= min(capacity, _MAX_REQUESTS) and not first.is_closed:
                return
            if not self._waiting.popleft().is_closed:
                if (name := first.codec.served.name) not in self._batches:
                    self._batches[name] = _Batch(self._decoder(first, _MAX_REQUESTS), [])
                self._batches[name].streams.append(first)

    def _decoder(self, stream: _Stream, slots: int) -> Decoder:
        record = generation.recorder(self._engine) if slots > 1 else None
        return Decoder(self._engine, self.stops(stream.codec), self._budget, max_slots=slots, record=record)

    def _take_turn(self, name: str) -> None:
        """If a batch fails, each of its requests goes on alone, so that only the one at fault gets the error."""
        streams = self._batches[name].streams
        try:
            self._advance(self._batches[name])
        except CaptureError as error:
            generation.give_up_graphs(self._engine, error)
        except Exception as error:
            log.warning("A batch of %d failed, so each goes on alone: %s", len(streams), first_line(error))
        else:
            if streams:
                return
        del self._batches[name]  # and with it its cache
        for stream in streams:
            self._finish(stream, self._alone)

    def _advance(self, batch: _Batch) -> None:
        decoder, streams = batch
        self._models.select(streams[0].codec.served)
        if new := [[stream.request] for stream in streams if not stream.request.answer]:
            _report(streams, decoder.prefill(new, self._prefill_tokens, partial(_report, streams, [])))
        for _ in range(_DECODES_PER_TURN if len(self._batches) > 1 else 1):
            if streams:
                _report(streams, decoder.decode())

    def _finish(self, stream: _Stream, work: Callable[[_Stream], None]) -> None:
        try:
            if stream.request.remaining and not stream.is_closed:
                self._models.select(stream.codec.served)
                work(stream)
        except Exception as error:
            log.exception("A request failed")
            stream.end(RuntimeError(first_line(error)))  # the error itself would keep the cache alive
        else:
            stream.end()

    def _alone(self, stream: _Stream) -> None:
        list(self._decoder(stream, 1).answer([[stream.request]], self._prefill_tokens, stream.flush))

    def _padded(self, stream: _Stream) -> None:
        generation.fill_answers(self._engine, [stream.request], self.stops(stream.codec), stream.flush)


def _report(streams: list[_Stream], ended: list[GenerationRequest]) -> None:
    for stream in list(streams):
        stream.flush()
        if any(request is stream.request for request in ended):
            stream.end()
            streams.remove(stream)
