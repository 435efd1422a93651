"""The second stage: resume, step, save, and stop when told to."""

import logging
import shutil
from pathlib import Path

from peft import PeftModel

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.job import Job
from slurmtune_trainer.models import add_adapter, choose_device, load_base
from slurmtune_trainer.train.batches import rows_of_step
from slurmtune_trainer.train.checkpoints import Checkpoints
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.pace import Pace
from slurmtune_trainer.train.ranks import Ranks
from slurmtune_trainer.workspace import Prepared, Trained

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    prepared = job.workspace.pinned()
    recipe, tokens = prepared.recipe, Tokens(Path(prepared.tokens_path))
    device = choose_device(job)
    ranks = Ranks(job, device)
    checkpoints = Checkpoints(job.workspace, job.order.checkpoint.keep)

    # A job that was preempted in its last seconds may have finished all the same.
    if not ranks.total(ranks.is_first and job.workspace.adapter.exists()):
        job.busy("loading the model")
        model = add_adapter(load_base(prepared.model_path, device), recipe.lora, recipe.training.seed)
        learner = Learner(model, recipe.training, prepared.total_steps, ranks, job.beat)
        if step := ranks.total(checkpoints.newest_whole() if ranks.is_first else 0):
            learner.restore(checkpoints.load(step))
        with job.deferring_signals():
            _take_steps(job, prepared, tokens, learner, ranks, checkpoints)
            if ranks.is_first:
                job.workspace.store(job.workspace.training_file, Trained(losses=learner.losses))
                _publish_adapter(job, prepared, tokens, model)
    if ranks.is_first:
        checkpoints.clear()
        job.report(job.workspace.survey(prepared))


def _take_steps(
    job: Job, prepared: Prepared, tokens: Tokens, learner: Learner, ranks: Ranks, checkpoints: Checkpoints
) -> None:
    total_steps = prepared.total_steps
    pace = Pace(job.order.checkpoint.every, job.deadline, learner.state_bytes)
    job.report(Report(progress=pace.progress(learner.losses, total_steps), checkpoint_step=learner.step))
    while learner.step < total_steps:
        rows = rows_of_step(prepared.recipe.training, len(tokens.train_rows), learner.step)
        sequences = tokens.sequences(tokens.train_rows[rows])
        learner.learn(sequences)
        pace.stepped(sum(len(sequence.tokens) for sequence in sequences))
        progress = pace.progress(learner.losses, total_steps)
        job.report(Report(progress=progress))
        log.info("Step %d/%d, loss %.4f", learner.step, total_steps, learner.losses[-1])
        if learner.step == total_steps:
            break

        # Any rank may get a signal alone, and all have to stop at the same step.
        out_of_time = ranks.is_first and pace.out_of_time(learner.step)
        stop = ranks.total(job.stop_requested or out_of_time)
        if ranks.is_first and (stop or pace.save_is_due(learner.step)):
            job.busy("saving a checkpoint", progress)
            checkpoints.save(learner.step, learner.state())
            pace.saved()
            job.report(Report(progress=progress, checkpoint_step=learner.step))
        if stop:
            ranks.total(0)  # a rank that left early might take the job down in mid-save
            raise StageError(Exit.BUDGET_SPENT if out_of_time else Exit.STOPPED, f"Stopped at step {learner.step}.")


def _publish_adapter(job: Job, prepared: Prepared, tokens: Tokens, model: PeftModel) -> None:
    # Named as the user named it, so that the adapter also opens away from this cluster's cache.
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = prepared.recipe.model.source, prepared.model_commit
    with job.workspace.publishing(job.workspace.adapter) as draft:
        # Told not to guess, PEFT would ask the Hub whether the vocabulary changed.
        model.save_pretrained(str(draft), save_embedding_layers=False)
        shutil.copytree(tokens.tokenizer_folder, draft, dirs_exist_ok=True)
        # safetensors writes for the owner alone, whatever the umask.
        shutil.copymode(draft / "adapter_config.json", draft / "adapter_model.safetensors")
