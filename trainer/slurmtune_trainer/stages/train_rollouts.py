"""Puts together what a task that samples its own answers needs in the train stage."""

from slurmtune_api.base import Json
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.store import EvalPrompt, TokenizedData
from slurmtune_trainer.engine.generation import stop_ids
from slurmtune_trainer.metrics.answer_reader import AnswerReader
from slurmtune_trainer.metrics.graders.marks import Sample
from slurmtune_trainer.metrics.questions import sample_of
from slurmtune_trainer.metrics.rewards import Rewards
from slurmtune_trainer.modeling.loading import unwrap
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.rollouts import Rollouts
from slurmtune_trainer.training.validation import TrainingRows

_ROWS_TO_CHOOSE_A_PARSER = 200


def rollouts_for(
    job: Job, prepared: Prepared, data: TokenizedData, rows: TrainingRows, runner: MicroBatchRunner
) -> Rollouts | None:
    recipe, task = prepared.recipe, task_for(prepared.recipe)
    if not task.sampling:
        return None
    tokenizer, rewards = data.tokenizer(recipe.model.trust_remote_code), None
    stops = stop_ids(tokenizer, data.contents.stop_token, unwrap(runner.model).generation_config.eos_token_id)
    if task.rewards:
        examples = [data.row(row).question for row in data.train_rows[:_ROWS_TO_CHOOSE_A_PARSER].tolist()]
        reader = AnswerReader(tokenizer, data.contents, [*filter(None, examples)], recipe.model.chat_template_kwargs)

        def read(question: EvalPrompt, item: Json, tokens: list[int]) -> Sample:
            return sample_of(reader.read(question, tokens), item)

        rewards = Rewards(task.rewards, read, job.workspace.cache, job.spec.secret_variables)
    parts = runner.engine, runner.group, job.reporter.heartbeat
    return Rollouts(task.sampling, recipe.training.seed, rows, stops, rewards, *parts)
