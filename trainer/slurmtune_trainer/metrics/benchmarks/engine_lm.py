"""lm-eval's model interface over the engine. It tokenizes, truncates and stops as lm-eval's own `HFLM` does."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import PreTrainedTokenizerBase

from slurmtune_api.base import Json
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.engine.continuous_batching import GenerationRequest
from slurmtune_trainer.engine.engine import Engine, forward_request
from slurmtune_trainer.engine.generation import fill_answers, halving_on_oom, stop_ids, token_budget
from slurmtune_trainer.modeling.loading import unwrap

Item = TypeVar("Item")
Continuation = tuple[object, list[int], list[int]]  # lm-eval's cache key, the context, and the tokens to score
_REQUESTS_AT_ONCE = 4096  # bounds the tokens that are in memory
_CHOICES_AT_ONCE = 16  # of one question, in one micro-batch


class EngineLM(TemplateLM):  # type: ignore[misc]
    tokenizer_name = ""  # only for a cache of lm-eval's, which is off

    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        template_variables: Json | None,
        heartbeat: Callable[[], None],
    ) -> None:
        """`template_variables` is None where the chat template is not applied."""
        super().__init__()
        self._engine, self.tokenizer, self._heartbeat = engine, tokenizer, heartbeat
        self._template_variables = template_variables
        self._max_length: int = resolve_max_length(engine.model.config, tokenizer)
        self._prefix = str(tokenizer.decode(self.prefix_token_id))
        self._encoded: dict[str, list[int]] = {}

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def apply_chat_template(self, chat_history: list[Json], add_generation_prompt: bool = True) -> str:
        render: Callable[[list[Json]], object] = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_variables or {},
        )
        try:
            return str(render(chat_history))
        except TemplateError:
            return str(render([message for message in chat_history if message["role"] != "system"]))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None and string in self._encoded:
            return self._encoded[string]
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)  # a chat template has put it there
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Task by task, since the examples that start all questions of one are then computed only once."""
        scores = []
        for _, of_task in groupby(requests, key=lambda request: request.task_name):
            for chunk in _chunks(list(of_task), _REQUESTS_AT_ONCE):
                pairs = [request.args for request in chunk]
                self._encode_ahead([text for context, rest in pairs for text in (context.rstrip(), context + rest)])
                scores += super().loglikelihood(chunk, disable_tqdm=True)
        return scores

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        owners: list[int] = []
        windows: list[Continuation] = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self._max_length, context_len=1):
                owners.append(index)
                context, rest = make_disjoint_window(window)
                windows.append((None, context, rest))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    @torch.inference_mode()
    def generate_until(self, requests: list[Instance]) -> list[str]:
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        self._encode_ahead([request.args[0] for request in requests])
        asked = [self._generation(request.args[0], one) for request, one in zip(requests, options, strict=True)]
        fill_answers(self._engine, asked, self._stop_ids(), self._heartbeat)
        texts = (self.tokenizer.decode(request.answer, skip_special_tokens=True) for request in asked)
        return [
            postprocess_generated_text(text, [*one["until"], self.tokenizer.eos_token], think_end_token=None)
            for text, one in zip(texts, options, strict=True)
        ]

    def _encode_ahead(self, texts: list[str]) -> None:
        """All at once, on all cores: one by one, the GPU would wait for the tokenizer."""
        self._encoded = {}
        for has_prefix in (False, True):
            if batch := list({text for text in texts if text.startswith(self._prefix) == has_prefix}):
                encoded = self.tokenizer(batch, add_special_tokens=not has_prefix, return_attention_mask=False)
                self._encoded |= zip(batch, encoded["input_ids"], strict=True)

    @torch.inference_mode()
    def _loglikelihood_tokens(self, requests: Sequence[Continuation], **_: Any) -> list[tuple[float, bool]]:
        engine, sequences = self._engine, [self._sequence(context, rest) for _, context, rest in requests]
        groups = self._questions(requests)
        forward_requests = [[forward_request(sequences[index]) for index in group] for group in groups]
        schedule = engine.schedule(forward_requests, token_budget(engine))
        prefix = engine.prefill_prefix(schedule.prefix_tokens)
        batches = [[index for group in batch for index in groups[group]] for batch in schedule.batches]
        found: dict[int, tuple[float, bool]] = {}
        for batch, scores in halving_on_oom(
            batches, lambda batch: engine.forward([sequences[i] for i in batch], prefix)
        ):
            self._heartbeat()
            logprobs, not_argmax = scores.sequence_logprobs.tolist(), scores.sum_by_sequence(1 - scores.is_argmax)
            if any(map(math.isnan, logprobs)):
                raise StageError(Exit.LOSS_NOT_FINITE, "A benchmark's loss is nan. Lower training.learningRate.")
            found |= zip(batch, zip(logprobs, (not_argmax == 0).tolist(), strict=True), strict=True)
        return [found[index] for index in range(len(requests))]

    def _sequence(self, context: list[int], rest: list[int]) -> TokenSequence:
        """A context that is too long loses its start."""
        if not 0 < len(rest) <= self._max_length:
            problem = "longer than the model can read" if rest else "one token with the end of its question"
            raise InputError("InvalidBenchmark", f"A benchmark's choice is {problem}. Change the task, or remove it.")
        tokens = ((context or [self.prefix_token_id]) + rest)[-self._max_length - 1 :]
        return TokenSequence(tokens, [False] * (len(tokens) - len(rest)) + [True] * len(rest))

    def _questions(self, requests: Sequence[Continuation]) -> list[list[int]]:
        """Indexes of the requests that go in one micro-batch, where the context that they share is computed once."""
        by_context: dict[object, list[int]] = defaultdict(list)
        for index, (_, context, rest) in enumerate(requests):
            shares = "sharedPrefix" in self._engine.optimizations and len(context) + len(rest) <= self._max_length
            by_context[tuple(context) if shares and len(context) > 1 else index].append(index)
        return [chunk for group in by_context.values() for chunk in _chunks(group, _CHOICES_AT_ONCE)]

    def _generation(self, prompt: str, options: Json) -> GenerationRequest:
        tokens, limit, until = (
            self.tok_encode(prompt) or [self.prefix_token_id],
            options["max_gen_toks"],
            options["until"],
        )
        if limit >= self._max_length:  # HFLM gives up here
            limit = self._max_length - min(len(tokens), self._max_length // 2)
        # A stop string may be generated in other tokens than it is encoded in.
        lookback = 2 + max((len(self.tok_encode(stop, add_special_tokens=False)) for stop in until), default=0)

        def has_stop_string(answer: list[int]) -> bool:
            end = self.tokenizer.decode(answer[-lookback:]) if until else ""
            return any(stop in end for stop in until)

        return GenerationRequest(tokens[limit - self._max_length :], limit, is_complete=has_stop_string)

    def _stop_ids(self) -> list[int]:
        variables, configured = self._template_variables, unwrap(self._engine.model).generation_config.eos_token_id
        end_of_turn = None if variables is None else ChatTemplate(self.tokenizer, variables).end_of_turn()
        return stop_ids(self.tokenizer, end_of_turn or str(self.tokenizer.eos_token), configured)


def _chunks(items: list[Item], size: int) -> Iterator[list[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))
