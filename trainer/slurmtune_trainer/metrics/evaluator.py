"""Runs one model on an eval set: its losses with teacher forcing, and its generated answers."""

import math
from collections.abc import Callable

import torch
from peft import PeftModel

from slurmtune_api.evaluation import Evaluation
from slurmtune_api.exits import Exit
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.data.tokenize.chat_template import ChatTemplate
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.engine.engine import Engine, ForwardPass, forward_request
from slurmtune_trainer.engine.generation import Completion, generate, halving_on_oom, token_budget
from slurmtune_trainer.engine.optimizations import Device, optimizations_for
from slurmtune_trainer.engine.parity_check import check_parity
from slurmtune_trainer.metrics.answer_reader import AnswerReader
from slurmtune_trainer.metrics.assessment import Evidence
from slurmtune_trainer.metrics.questions import Questions
from slurmtune_trainer.metrics.records import Answer, EvalSet, ModelScores, RowTotals, ScoredRow
from slurmtune_trainer.metrics.registry import ModelOutputs
from slurmtune_trainer.modeling.device import has_bf16
from slurmtune_trainer.modeling.loading import LanguageModel, positions_of

# For chatLoss, which would show no forgetting on the task's own rows. They are model-written.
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
    optimizations = optimizations_for(unsupported, device, adapter=isinstance(model, PeftModel), generates=True)
    check_parity(engine := Engine(model.eval()), optimizations.used)
    return engine


class Evaluator:
    def __init__(
        self, eval_set: EvalSet, evaluation: Evaluation, model_spec: BaseModelSpec, heartbeat: Callable[[], None]
    ) -> None:
        self._max_new_tokens, self._heartbeat = evaluation.max_new_tokens, heartbeat
        self._sampled_tokens = eval_set.sampled_tokens
        self._parts = [Questions(part, evaluation.prompts) for part in eval_set.parts]
        self.tokenizer = self._parts[0].tokens.tokenizer(model_spec.trust_remote_code)
        self._template = ChatTemplate(self.tokenizer, model_spec.chat_template_kwargs)

    @torch.inference_mode()
    def score(self, engine: Engine, base: ModelScores | None) -> ModelScores:
        """`base` is None for the base model itself."""
        rows = [row for part in self._parts for row in self._score_rows(engine, part)]
        own_chat = base.own_chat if base else self._chat(engine)
        chat = self._totals(engine, [[TokenSequence.answering(*tokens)] for tokens in own_chat])
        answers = [answer for part in self._parts for answer in self._answer_prompts(engine, part)]
        evidence = Evidence(ModelOutputs(rows, answers, chat))
        estimates = evidence.estimates(evidence.observations())
        return ModelScores(
            metrics=evidence.metrics(estimates),
            samples={name: estimate.samples for name, estimate in estimates.items()},
            answers=answers,
            own_chat=own_chat,
            rows=rows,
            chat=chat,
        )

    @torch.inference_mode()
    def distances(self, engine: Engine, forward_pass: ForwardPass, answers: list[Answer]) -> list[ScoredRow]:
        """A task's own loss on these answers, or with none on the rows'. So every model gets the same text."""
        found, positions = [], positions_of(engine.model.config)
        for part in self._parts:
            own = [answer for answer in answers if answer.dataset == part.dataset]
            rows = [[self._as_tokens(answer, part, positions)] for answer in own]
            rows = rows or [row.sequences for row in part.rows if row.sequences]
            found += [ScoredRow(dataset=part.dataset, answer=one) for one in self._totals(engine, rows, forward_pass)]
        return found

    def _as_tokens(self, answer: Answer, part: Questions, positions: int | None) -> TokenSequence:
        texts = answer.prompt, answer.answer if answer.generated is None else answer.generated
        prompt, tokens = (self.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        tokens += [] if answer.capped and tokens else [part.tokens.contents.stop_token_id]
        return TokenSequence.answering(prompt, tokens[: positions and max(positions - len(prompt), 1)])

    def _score_rows(self, engine: Engine, part: Questions) -> list[ScoredRow]:
        totals = iter(self._totals(engine, [row.sequences for row in part.rows if row.sequences]))
        rejected = iter(self._totals(engine, [row.rejected for row in part.rows if row.rejected]))
        return [
            ScoredRow(
                dataset=part.dataset,
                answer=next(totals) if row.sequences else None,
                rejected=next(rejected) if row.rejected else None,
            )
            for row in part.rows
        ]

    def _totals(
        self, engine: Engine, rows: list[list[TokenSequence]], own: ForwardPass | None = None
    ) -> list[RowTotals]:
        if not (sequences := [sequence for row in rows for sequence in row]):
            return []
        schedule = engine.schedule([[forward_request(sequence)] for sequence in sequences], token_budget(engine))
        scorer, sums = own or engine, torch.zeros(len(sequences), 3, dtype=torch.float64)
        prefix = scorer.prefill_prefix(schedule.prefix_tokens)
        scored = halving_on_oom(schedule.batches, lambda batch: scorer.forward([sequences[i] for i in batch], prefix))
        for batch, scores in scored:
            self._heartbeat()
            correct_tokens = scores.sum_by_sequence(scores.is_argmax)
            columns = [-scores.sequence_logprobs, correct_tokens, torch.tensor(scores.lengths)]
            sums[batch] = torch.stack([column.to("cpu", torch.float64) for column in columns], dim=1)
            if not math.isfinite(loss := sums[batch, 0].sum().item()):
                raise StageError(Exit.LOSS_NOT_FINITE, f"A scored row's loss is {loss}. Lower training.learningRate.")
        by_row = (part.sum(0).tolist() for part in sums.split(list(map(len, rows))))
        return [RowTotals(loss, correct, int(tokens)) for loss, correct, tokens in by_row]

    def _generate(self, engine: Engine, part: Questions, prompts: list[str], limit: int) -> list[Completion]:
        return generate(engine, self.tokenizer, prompts, part.tokens.contents.stop_token, limit, self._heartbeat)

    def _chat(self, engine: Engine) -> list[tuple[list[int], list[int]]]:
        if not (part := next((part for part in self._parts if part.has_conversations), None)):
            return []
        prompts = [self._template.render([{"role": "user", "content": text}], prompt=True) for text in CHAT_PROMPTS]
        positions = positions_of(engine.model.config) or math.inf
        fitting = [prompt for prompt in prompts if len(self.tokenizer.encode(prompt)) < positions]
        return [(one.prompt, one.answer) for one in self._generate(engine, part, fitting, CHAT_ANSWER_TOKENS)]

    def _answer_prompts(self, engine: Engine, part: Questions) -> list[Answer]:
        prompts = part.prompts
        longest = max((len(self.tokenizer.encode(reference)) for reference in part.fitting_references), default=1)
        limit = self._max_new_tokens or max(math.ceil(1.25 * longest), self._sampled_tokens)
        reader = AnswerReader(self.tokenizer, part.tokens.contents, prompts, self._template.variables)
        completions = self._generate(engine, part, [prompt.prompt for prompt in prompts], limit)
        return [
            reader.read(prompt, completion.answer, capped=completion.capped).model_copy(
                update={"dataset": part.dataset}
            )
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
