"""The third stage: load the adapter from disk, and score the base and the tuned model on the same rows."""

import logging
import math
from pathlib import Path

import torch
from peft import PeftModel
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from slurmtune_api.exits import Exit
from slurmtune_api.results import Metrics
from slurmtune_trainer.data.store import Sequence, Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.evaluate.batching import in_batches
from slurmtune_trainer.evaluate.calls import call_metrics
from slurmtune_trainer.evaluate.generate import generate
from slurmtune_trainer.evaluate.readers import choose_reader
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import LanguageModel, choose_device, load_base
from slurmtune_trainer.train.learner import default_token_budget
from slurmtune_trainer.train.loss import answer_logits
from slurmtune_trainer.workspace import Answer, Scored, Side

log = logging.getLogger(__name__)
_SIDES: tuple[Side, ...] = ("base", "tuned")


def evaluate(job: Job) -> None:
    workspace = job.workspace
    prepared = workspace.pinned()
    if not workspace.adapter.exists():
        raise StageError(Exit.FILES_MISSING, f"{workspace.adapter} has gone since training.")
    job.busy("loading the model")
    tokens = Tokens(Path(prepared.tokens_path))
    tokenizer = AutoTokenizer.from_pretrained(workspace.adapter)
    base = load_base(prepared.model_path, choose_device(job))

    # The base goes first, before the adapter is loaded: some kinds, such as PiSSA, rewrite its weights.
    for side in _SIDES:
        if not workspace.scores_file(side).exists():  # an earlier attempt may have got this far
            job.busy(f"scoring the {side} model")
            model = base if side == "base" else PeftModel.from_pretrained(base, workspace.adapter)
            with torch.inference_mode():
                scored = _score(job, model.eval(), tokenizer, tokens)
            log.info("%s: %s", side, scored.metrics.wire())
            workspace.store(workspace.scores_file(side), scored)
    job.report(workspace.survey(prepared))


def _score(job: Job, model: LanguageModel, tokenizer: PreTrainedTokenizerBase, tokens: Tokens) -> Scored:
    contents, evaluation = tokens.contents, job.order.evaluation
    loss, accuracy = _loss_and_accuracy(job, model, tokens.sequences(contents.holdout))

    questions = [tokens.question(row) for row in contents.holdout[: evaluation.prompts]]
    longest = max((len(tokenizer.encode(question.reference)) for question in questions), default=1)
    limit = evaluation.max_new_tokens or math.ceil(1.25 * longest)
    prompts = [question.prompt for question in questions]
    written = generate(model, tokenizer, prompts, contents.stop_token, limit, job.beat)

    read = choose_reader(contents.call_syntax, tokenizer, contents.stop_token, questions)
    answers = [answer.removesuffix(contents.stop_token) for answer in written]
    return Scored(
        metrics=Metrics(loss=loss, accuracy=accuracy, **(call_metrics(questions, answers, read) if read else {})),
        answers=[
            Answer(prompt=question.prompt, reference=question.reference.removesuffix(contents.stop_token), answer=text)
            for question, text in zip(questions, answers, strict=True)
        ],
    )


def _loss_and_accuracy(job: Job, model: LanguageModel, sequences: list[Sequence]) -> tuple[float, float]:
    def measure(batch: list[int]) -> tuple[float, int, int]:
        logits, targets = answer_logits(model, [sequences[index] for index in batch])
        job.beat()
        return (
            cross_entropy(logits, targets, reduction="sum").item(),
            int((logits.argmax(-1) == targets).sum()),
            len(targets),
        )

    lengths = [len(sequence.tokens) for sequence in sequences]
    sums = [found for _, found in in_batches(lengths, default_token_budget(model.device), measure)]
    loss, right, count = map(sum, zip(*sums, strict=True))
    if not math.isfinite(loss):
        raise StageError(Exit.LOSS_NOT_FINITE, f"The loss on held-out rows is {loss}. Lower training.learningRate.")
    return round(loss / count, 5), round(right / count, 5)
