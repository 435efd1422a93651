"""The GPU stage of a prediction. It runs as the stage train, which has many ranks, resumes, and keeps to a budget.

Rows are answered in rounds. Rank 0 says which rows a round has, and each copy of the model takes its share.
"""

import logging
import os
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path

import torch

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import remove
from slurmtune_trainer.core.prediction_record import finished
from slurmtune_trainer.core.records import load
from slurmtune_trainer.data.prompt_store import PromptStore
from slurmtune_trainer.modeling.device import choose_device
from slurmtune_trainer.planning.prediction import at_full_length, check_copy_fits, gpus_per_copy, place_copies
from slurmtune_trainer.runtime.predictions import Predictions, PreparedPrediction
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.predict_meetings import Meetings
from slurmtune_trainer.stages.predict_model import Predictor
from slurmtune_trainer.stages.predict_prepare import inputs_intact, survey
from slurmtune_trainer.training.distributed import ProcessGroup

log = logging.getLogger(__name__)
# A round ends with its longest answer, while the other slots are idle. So it has many times the rows that run at once.
_ROWS_PER_COPY = {"cuda": 2048, "cpu": 64}


def predict(job: Job) -> None:
    spec, workspace = job.spec, job.workspace
    prepared = load(PreparedPrediction, workspace.recipe_file)
    if not (prepared and inputs_intact(prepared)):
        raise StageError(Exit.FILES_MISSING, "The model or the tokenised rows have changed or gone since prepare.")
    device = choose_device(spec, job.rank_info)
    assert job.rank_info.world_size == spec.ranks, f"{job.rank_info.world_size} of {spec.ranks} ranks started"
    if device.type == "cuda":
        spec.hardware.memory_bytes = torch.cuda.get_device_properties(device).total_memory
    planned = at_full_length(prepared, prepared.max_new_tokens)
    needed = gpus_per_copy(planned, spec.hardware)
    # A rank that lends its GPU to a copy only waits. In NCCL, it would do so on that GPU and slow the copy down.
    meets_on = device if needed == 1 else torch.device("cpu")
    group = ProcessGroup(job.rank_info, meets_on, job.reporter, spec.hang_timeout_seconds)
    seats = group.all_gather((os.getenv("SLURMD_NODENAME", ""), job.rank_info.local_rank))
    check_copy_fits(planned, spec.hardware, gpus_on_a_node=1 + max(local_rank for _, local_rank in seats))
    copies = place_copies(seats, max(group.all_gather(needed)))
    # A job that was preempted in its last seconds may have finished all the same.
    if not group.any_rank(group.is_main and bool(finished(workspace.results))):
        _answer_all(job, prepared, group, device, copies)
    if group.is_main:
        remove(workspace.scratch)
        job.reporter.report(survey(prepared, workspace.results))


def _answer_all(
    job: Job, prepared: PreparedPrediction, group: ProcessGroup, device: torch.device, copies: dict[int, range]
) -> None:
    store = PromptStore(Path(prepared.tokens_path))
    predictions = Predictions(job.workspace, store, job.reporter.heartbeat) if group.is_main else None
    unanswered = predictions.unanswered() if predictions else iter(())

    def next_round() -> list[int]:
        return group.all_gather(list(islice(unanswered, len(copies) * _ROWS_PER_COPY[device.type])))[0]

    if rows := next_round():
        log.info("Answering with %d copies of the model", len(copies))
        predictor = Predictor(job, prepared, store, device, copies[group.rank]) if group.rank in copies else None
        group.barrier()
        with job.stop.deferred(), closing(predictor.engine) if predictor else nullcontext():
            meetings = Meetings(job, group, predictions, store.row_count)
            while rows:
                if predictor:
                    share = rows[list(copies).index(group.rank) :: len(copies)]
                    for row, answer, tokens in predictor.answers(share, meetings.attend_if_due):
                        meetings.bring(row, answer, tokens)
                meetings.end_round()
                rows = next_round()
    if predictions:
        job.reporter.set_activity("writing the predictions")
        predictions.publish()
