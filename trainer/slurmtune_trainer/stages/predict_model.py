"""One copy of the model in a prediction. It decodes greedily, as scoring does."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch

from slurmtune_trainer.core.json_lines import json_line
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.prompt_store import PromptStore
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.generation import Completion, completions, stop_ids
from slurmtune_trainer.metrics.call_parsers import choose_parser, thinking_and_text
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from slurmtune_trainer.metrics.tool_calls import CallParser
from slurmtune_trainer.modeling.loading import load_base, unwrap
from slurmtune_trainer.modeling.lora import load_adapter
from slurmtune_trainer.runtime.predictions import Answer, PreparedPrediction
from slurmtune_trainer.stages.job import Job

_PROMPT_END_TOKENS = 32  # enough to see whether the prompt opened the thinking


class Predictor:
    def __init__(
        self, job: Job, prepared: PreparedPrediction, store: PromptStore, device: torch.device, gpus: range
    ) -> None:
        self._store, self._limit = store, prepared.max_new_tokens
        job.reporter.set_activity("loading the model")
        with job.reporter.slow_io(prepared.shape.size_bytes):
            self.engine = _engine(prepared, device, gpus)
        self._tokenizer = store.tokenizer(prepared.recipe.model.trust_remote_code)
        self._variables = prepared.recipe.model.chat_template_kwargs
        eos_ids = unwrap(self.engine.model).generation_config.eos_token_id
        self._stops = stop_ids(self._tokenizer, store.contents.stop_token, eos_ids)

    @torch.inference_mode()
    def answers(self, rows: list[int], heartbeat: Callable[[], None]) -> Iterator[tuple[int, Answer, int]]:
        """Yields each row as it ends, with its answer and the number of tokens that it took."""
        prompts = dict(zip(rows, self._store.prompts(rows), strict=True))
        yield from ((row, Answer(skipped=prompt.skipped), 0) for row, prompt in prompts.items() if prompt.skipped)
        asked = [row for row, prompt in prompts.items() if not prompt.skipped]
        tokens = [prompts[row].tokens.tolist() for row in asked]
        for index, completion in completions(self.engine, tokens, self._stops, self._limit, heartbeat):
            answer = self._answer(completion, prompts[asked[index]].tools)
            yield asked[index], answer, len(completion.prompt) + len(completion.answer)

    def _answer(self, completion: Completion, tools: list[Json]) -> Answer:
        written = str(self._tokenizer.decode(completion.answer if completion.capped else completion.answer[:-1]))
        prompt_end = str(self._tokenizer.decode(completion.prompt[-_PROMPT_END_TOKENS:]))
        thinking, text = thinking_and_text(written, self._tokenizer, self._store.contents.stop_token, prompt_end)
        calls = self._parse_calls(written, tools).calls if tools and self._parse_calls else []
        as_json = json_line(calls).decode() if calls else None
        text = text or as_json or ""  # some models address a call to the tool, and say nothing to the user
        return Answer(text=text, thinking=thinking or None, tool_calls=as_json, capped=completion.capped)

    @cached_property
    def _parse_calls(self) -> CallParser | None:
        contents = self._store.contents
        return choose_parser(contents.call_syntax, self._tokenizer, contents.stop_token, [], self._variables)


def _engine(prepared: PreparedPrediction, device: torch.device, gpus: range) -> Engine:
    options: dict[str, Any] = {}
    if device.type == "cuda" and len(gpus) > 1:
        options = {"device_map": "auto", "max_memory": {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}}
    base = load_base(prepared.start.model, prepared.recipe, device, **options)
    return evaluation_engine(load_adapter(base, prepared.start.adapter) if prepared.start.adapter else base)
