"""Computes every metric of one model on one eval set."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from peft import PeftModel

from slurmtune_api.evaluation import Evaluation
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.results import Metric, Metrics
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import Answer, ModelScores
from slurmtune_trainer.data.store import EvalPrompt, TokenizedData, TokenSequence
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.engine.engine import Engine, forward_request
from slurmtune_trainer.engine.generation import Completion, generate, halving_on_oom, token_budget
from slurmtune_trainer.engine.optimizations import Device, optimizations_for
from slurmtune_trainer.engine.parity_check import check_parity
from slurmtune_trainer.metrics.call_parsers import choose_parser
from slurmtune_trainer.metrics.registry import METRICS, ModelOutputs, RowTotals, is_plain_chat, prompts_of
from slurmtune_trainer.metrics.tool_calls import judge
from slurmtune_trainer.modeling.device import has_bf16
from slurmtune_trainer.modeling.loading import LanguageModel

# For chatLoss, where a run's own rows hold no plain conversation. They are model-written.
CHAT_PROMPTS = (
    "Why is the sky blue?",
    "Suggest a dinner that I can cook in twenty minutes.",
    "Write a short note thanking a neighbour for watering my plants.",
    "What is the difference between a virus and a bacterium?",
    "I can't get to sleep before midnight. What might help?",
    "Write a Python function that counts the vowels in a string.",
    "A train goes 180 km in two and a half hours. What is its average speed?",
    "Translate into French: The library opens at nine.",
    "Tell me a very short story about a lighthouse keeper.",
    "Explain compound interest to a ten-year-old.",
    "What should I pack for a rainy weekend of hiking?",
    "Make this more polite: Send me the file now.",
    "Why did the Roman Empire build so many roads?",
    "Give me three names for a small bakery.",
    "I had a bad day at work and feel like quitting.",
    "Is it better to rent or to buy a home?",
)
CHAT_ANSWER_TOKENS = 64


@torch.no_grad()
def evaluation_engine(model: LanguageModel) -> Engine:
    device: Device = "cpu" if model.device.type == "cpu" else "bf16 gpu" if has_bf16(model.device) else "fp32 gpu"
    unsupported = find_unsupported(model, trains=False)
    optimizations = optimizations_for(unsupported, device, adapter=isinstance(model, PeftModel))
    check_parity(engine := Engine(model.eval()), optimizations.used)
    return engine


class Evaluator:
    def __init__(
        self, folder: Path, evaluation: Evaluation, model_spec: BaseModelSpec, heartbeat: Callable[[], None]
    ) -> None:
        tokens = TokenizedData(folder)
        self._contents, self._evaluation, self._heartbeat = tokens.contents, evaluation, heartbeat
        self._rows = [tokens.row(index) for index in tokens.contents.holdout]
        self._prompts = prompts_of(self._rows, evaluation)
        self._tokenizer = tokens.tokenizer(model_spec.trust_remote_code)
        self._template = ChatTemplate(self._tokenizer, model_spec.chat_template_kwargs)

    @torch.inference_mode()
    def score(self, engine: Engine, base: ModelScores | None) -> ModelScores:
        """`base` is None for the base model itself."""
        totals = self._totals(engine, [row.sequences for row in self._rows])
        scored_rows = list(zip(self._rows, totals, strict=True))
        chosen = [row_totals for row, row_totals in scored_rows if row.rejected]
        rejected = self._totals(engine, [row.rejected for row in self._rows if row.rejected])
        chat, own_chat = [row_totals for row, row_totals in scored_rows if is_plain_chat(row)], []
        if self._prompts and not chat:
            own_chat = base.own_chat if base else self._chat(engine)
            chat = self._totals(engine, [[_with_answer(*tokens)] for tokens in own_chat])
        outputs = ModelOutputs(totals, list(zip(chosen, rejected, strict=True)), chat, *self._answer_prompts(engine))

        estimates = {name: estimate for name, metric in METRICS.items() if (estimate := metric.compute(outputs))}
        summary = {
            "cappedAnswers": sum(answer.capped for answer in outputs.answers),
            "intervals": {name: estimate.interval for name, estimate in estimates.items() if estimate.interval},
        }
        return ModelScores(
            metrics=Metrics.model_validate({name: estimate.value for name, estimate in estimates.items()} | summary),
            samples={name: estimate.samples for name, estimate in estimates.items()},
            answers=outputs.answers,
            own_chat=own_chat,
        )

    def _totals(self, engine: Engine, rows: list[list[TokenSequence]]) -> list[RowTotals]:
        if not (sequences := [sequence for row in rows for sequence in row]):
            return []
        schedule = engine.schedule([[forward_request(sequence)] for sequence in sequences], token_budget(engine))
        prefix, sums = (
            engine.prefill_prefix(schedule.prefix_tokens),
            torch.zeros(len(sequences), 3, dtype=torch.float64),
        )
        scored = halving_on_oom(schedule.batches, lambda batch: engine.forward([sequences[i] for i in batch], prefix))
        for batch, scores in scored:
            self._heartbeat()
            correct_tokens = scores.sum_by_sequence(scores.is_argmax)
            columns = [-scores.sequence_logprobs, correct_tokens, torch.tensor(scores.lengths)]
            sums[batch] = torch.stack([column.to("cpu", torch.float64) for column in columns], dim=1)
            if not math.isfinite(loss := sums[batch, 0].sum().item()):
                raise StageError(Exit.LOSS_NOT_FINITE, f"A scored row's loss is {loss}. Lower training.learningRate.")
        by_row = (part.sum(0).tolist() for part in sums.split(list(map(len, rows))))
        return [RowTotals(loss, correct, int(tokens)) for loss, correct, tokens in by_row]

    def _generate(self, engine: Engine, prompts: list[str], limit: int) -> list[Completion]:
        return generate(engine, self._tokenizer, prompts, self._contents.stop_token, limit, self._heartbeat)

    def _chat(self, engine: Engine) -> list[tuple[list[int], list[int]]]:
        prompts = [self._template.render([{"role": "user", "content": text}], prompt=True) for text in CHAT_PROMPTS]
        return [(one.prompt, one.answer) for one in self._generate(engine, prompts, CHAT_ANSWER_TOKENS)]

    def _answer_prompts(self, engine: Engine) -> tuple[list[Answer], list[dict[Metric, bool]]]:
        questions, stop = self._prompts, self._contents.stop_token
        longest = max((len(self._tokenizer.encode(question.reference)) for question in questions), default=1)
        limit = self._evaluation.max_new_tokens or math.ceil(1.25 * longest)
        parse = choose_parser(self._contents.call_syntax, self._tokenizer, stop, questions)
        generated = self._generate(engine, [question.prompt for question in questions], limit)
        answers, verdicts = [], []
        for question, completion in zip(questions, generated, strict=True):
            text = str(self._tokenizer.decode(completion.answer)).removesuffix(stop)
            verdicts.append(judge(parse(text, question.tools), question.calls, question.tools) if parse else {})
            answers.append(_answer_record(question, text, verdicts[-1], completion.capped, stop))
        return answers, verdicts


def _with_answer(prompt: list[int], answer: list[int]) -> TokenSequence:
    return TokenSequence(prompt + answer, [False] * len(prompt) + [True] * len(answer))


def _answer_record(question: EvalPrompt, text: str, verdict: dict[Metric, bool], capped: bool, stop: str) -> Answer:
    reference = question.reference.removesuffix(stop)
    right = verdict.get("exactCalls", not verdict.get("falseCalls")) if verdict else text.strip() == reference.strip()
    return Answer(
        prompt=question.prompt, asked=question.asked, reference=reference, answer=text, right=right, capped=capped
    )
