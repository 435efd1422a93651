"""Every metric of one model on one exam."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from peft import PeftModel

from slurmtune_api.aftermath import Evaluation
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.results import Metric, Metrics
from slurmtune_trainer.data.store import Question, Sequence, Tokens
from slurmtune_trainer.data.template import Template
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.evaluate import chat
from slurmtune_trainer.evaluate.batching import in_batches
from slurmtune_trainer.evaluate.calls import call_metrics, judge
from slurmtune_trainer.evaluate.estimates import Estimate, per_token, proportion, share_of_tokens
from slurmtune_trainer.evaluate.exam import is_plain_chat, questions_of
from slurmtune_trainer.evaluate.generate import Written, generate, token_budget
from slurmtune_trainer.evaluate.readers import choose_reader
from slurmtune_trainer.fast.engine import Engine, ask_of
from slurmtune_trainer.fast.fit import misfits
from slurmtune_trainer.fast.proof import prove
from slurmtune_trainer.models import LanguageModel, has_bf16
from slurmtune_trainer.planning.savings import Device, savings_for
from slurmtune_trainer.records import Answer, Scored


@dataclass
class _Sums:
    """Over the answer tokens of one row."""

    loss: float = 0
    hits: float = 0
    tokens: int = 0

    @property
    def mean(self) -> float:
        return self.loss / self.tokens

    def add(self, loss: float, hits: float, tokens: int) -> None:
        if not math.isfinite(loss):
            raise StageError(Exit.LOSS_NOT_FINITE, f"A scored row's loss is {loss}. Lower training.learningRate.")
        self.loss, self.hits, self.tokens = self.loss + loss, self.hits + hits, self.tokens + tokens


class _Answered(NamedTuple):
    answers: list[Answer]
    metrics: dict[Metric, Estimate]


@torch.no_grad()
def scoring_engine(model: LanguageModel) -> Engine:
    device: Device = "cpu" if model.device.type == "cpu" else "bf16 gpu" if has_bf16(model.device) else "fp32 gpu"
    savings = savings_for(misfits(model, trains=False), device, adapter=isinstance(model, PeftModel), may_fold=True)
    prove(engine := Engine(model.eval()), savings.used)
    return engine


class Examiner:
    def __init__(self, folder: Path, evaluation: Evaluation, spec: BaseModelSpec, beat: Callable[[], None]) -> None:
        tokens = Tokens(folder)
        self._contents, self._evaluation, self._beat = tokens.contents, evaluation, beat
        self._rows = [tokens.row(index) for index in tokens.contents.holdout]
        self._questions = questions_of(self._rows, evaluation)
        self._tokenizer = tokens.tokenizer(spec.trust_remote_code)
        self._template = Template(self._tokenizer, spec.chat_template_kwargs)

    @torch.inference_mode()
    def score(self, engine: Engine, base: Scored | None) -> Scored:
        """`base` is None for the base model itself."""
        rows = self._rows
        sums = self._sums(engine, [row.sequences for row in rows])
        hits = share_of_tokens([row.hits for row in sums], [row.tokens for row in sums])
        found: dict[Metric, Estimate] = {"loss": _mean_loss(sums), "accuracy": hits}

        if pairs := [(row, chosen) for row, chosen in zip(rows, sums, strict=True) if row.rejected]:
            rejected = self._sums(engine, [row.rejected for row, _ in pairs])
            preferred = [good.mean < bad.mean for (_, good), bad in zip(pairs, rejected, strict=True)]
            found["preferenceAccuracy"] = proportion(preferred)

        own_chat = []
        if plain := [chosen for row, chosen in zip(rows, sums, strict=True) if is_plain_chat(row)]:
            found["chatLoss"] = _mean_loss(plain)
        elif self._questions:
            own_chat = base.own_chat if base else self._chat(engine)
            found["chatLoss"] = _mean_loss(self._sums(engine, [[_answered(*tokens)] for tokens in own_chat]))

        answers, calls = self._answer(engine)
        found |= calls
        summary = {
            "cappedAnswers": sum(answer.capped for answer in answers),
            "intervals": {metric: estimate.interval for metric, estimate in found.items() if estimate.interval},
        }
        return Scored(
            metrics=Metrics.model_validate({metric: estimate.value for metric, estimate in found.items()} | summary),
            samples={metric: estimate.samples for metric, estimate in found.items()},
            answers=answers,
            own_chat=own_chat,
        )

    def _sums(self, engine: Engine, rows: list[list[Sequence]]) -> list[_Sums]:
        owners = [number for number, row in enumerate(rows) for _ in row]
        sequences = [sequence for row in rows for sequence in row]
        schedule = engine.schedule([[ask_of(sequence)] for sequence in sequences], token_budget(engine))
        stem = engine.stem(schedule.stem)
        sums = [_Sums() for _ in rows]
        for batch, found in in_batches(schedule.batches, lambda own: engine.predict([sequences[i] for i in own], stem)):
            self._beat()
            for index, loss, hits in zip(batch, found.losses.tolist(), found.hits.tolist(), strict=True):
                sums[owners[index]].add(loss, hits, sum(sequences[index].trained))
        return sums

    def _generate(self, engine: Engine, prompts: list[str], limit: int) -> list[Written]:
        return generate(engine, self._tokenizer, prompts, self._contents.stop_token, limit, self._beat)

    def _chat(self, engine: Engine) -> list[tuple[list[int], list[int]]]:
        prompts = [self._template.render([{"role": "user", "content": text}], prompt=True) for text in chat.PROMPTS]
        return [(written.prompt, written.answer) for written in self._generate(engine, prompts, chat.ANSWER_TOKENS)]

    def _answer(self, engine: Engine) -> _Answered:
        questions, stop = self._questions, self._contents.stop_token
        longest = max((len(self._tokenizer.encode(question.reference)) for question in questions), default=1)
        limit = self._evaluation.max_new_tokens or math.ceil(1.25 * longest)
        read = choose_reader(self._contents.call_syntax, self._tokenizer, stop, questions)
        generated = self._generate(engine, [question.prompt for question in questions], limit)
        answers, verdicts = [], []
        for question, written in zip(questions, generated, strict=True):
            text = str(self._tokenizer.decode(written.answer)).removesuffix(stop)
            verdicts.append(judge(read(text, question.tools), question.calls, question.tools) if read else {})
            answers.append(_recorded(question, text, verdicts[-1], written.capped, stop))
        return _Answered(answers, call_metrics(verdicts))


def _answered(prompt: list[int], answer: list[int]) -> Sequence:
    return Sequence(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def _mean_loss(rows: list[_Sums]) -> Estimate:
    return per_token([row.loss for row in rows], [row.tokens for row in rows])


def _recorded(question: Question, text: str, verdict: dict[Metric, bool], capped: bool, stop: str) -> Answer:
    reference = question.reference.removesuffix(stop)
    right = verdict.get("exactCalls", not verdict.get("falseCalls")) if verdict else text.strip() == reference.strip()
    return Answer(
        prompt=question.prompt, asked=question.asked, reference=reference, answer=text, right=right, capped=capped
    )
