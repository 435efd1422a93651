"""The base model with all its adapters, which writes one answer at a time in a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from slurmtune_trainer.evaluate.generate import stop_ids
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import autocast, choose_device, load_base, setting
from slurmtune_trainer.serve.menu import Menu
from slurmtune_trainer.serve.requests import Request
from slurmtune_trainer.serve.voices import Voice

_COLDEST = 1e-3  # below, sampling overflows, and would pick the likeliest token anyway


class _EachToken(StoppingCriteria):
    def __init__(self, take: Callable[[int], bool]) -> None:
        self._take = take

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        return torch.tensor([self._take(int(input_ids[0, -1]))], device=input_ids.device)


class Writer:
    def __init__(self, job: Job, menu: Menu) -> None:
        options = {"device_map": "auto"} if job.order.cuda and job.order.gpus > 1 else {}
        self._base: Any = load_base(menu.model, menu.recipe, choose_device(job), **options)
        self.positions: int | None = setting(self._base.config, "max_position_embeddings")
        self._own_stops = self._base.generation_config.eos_token_id
        self._base.generation_config = GenerationConfig()  # the request alone says how to sample
        self._tuned: PeftModel | None = None
        # PEFT takes no dot in an adapter's name.
        self._names = {one.adapter: f"adapter{index}" for index, one in enumerate(menu.served) if one.adapter}
        for folder, name in self._names.items():
            if self._tuned:
                self._tuned.load_adapter(folder, name, torch_device="cpu")
            else:
                self._tuned = PeftModel.from_pretrained(self._base, folder, name, torch_device="cpu")
        self._base.eval()
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))

    def stops(self, voice: Voice) -> list[int]:
        return stop_ids(voice.tokenizer, voice.served.stop_token, self._own_stops)

    async def tokens(self, voice: Voice, prompt: list[int], limit: int, request: Request) -> AsyncGenerator[int]:
        """Closing this frees the model for the next request."""
        loop, written, is_closed = asyncio.get_running_loop(), asyncio.Queue[int | None](), threading.Event()

        def take(token: int) -> bool:
            loop.call_soon_threadsafe(written.put_nowait, token)
            return is_closed.is_set()

        work = loop.run_in_executor(self._thread, self._write, voice, prompt, limit, request, take)
        work.add_done_callback(lambda _: written.put_nowait(None))
        try:
            while (token := await written.get()) is not None:
                yield token
            await work
        finally:
            is_closed.set()
            work.cancel()

    def _write(
        self, voice: Voice, prompt: list[int], limit: int, request: Request, take: Callable[[int], bool]
    ) -> None:
        stops, tokens = self.stops(voice), torch.tensor([prompt], device=self._base.device)
        sampling = {"do_sample": True, "temperature": request.temperature, "top_p": request.top_p, "top_k": 0}
        torch.manual_seed(torch.seed() if request.seed is None else request.seed)
        with self._speaking_as(voice), autocast(self._base.device):
            self._base.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=limit,
                eos_token_id=stops,
                pad_token_id=stops[0],
                stopping_criteria=StoppingCriteriaList([_EachToken(take)]),
                **sampling if min(request.temperature, request.top_p) > _COLDEST else {"do_sample": False},
            )

    def _speaking_as(self, voice: Voice) -> AbstractContextManager[Any]:
        if self._tuned and not voice.served.adapter:
            disabled: AbstractContextManager[Any] = self._tuned.disable_adapter()
            return disabled
        if self._tuned and voice.served.adapter:
            self._tuned.set_adapter(self._names[voice.served.adapter], inference_mode=True)
        return nullcontext()
