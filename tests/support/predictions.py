"""Prediction runs of the tiny model, and what a test can have each rank do before it predicts."""

import json
import os
from pathlib import Path

from slurmtune_trainer.stages import predict, predict_meetings
from support.stages import Stages, terminate
from support.tiny import write_jsonl

LIMIT = 6


def prediction(root, model, rows, limit=LIMIT, **recipe):
    root.mkdir(exist_ok=True)
    source = rows if isinstance(rows, Path) else write_jsonl(root / "rows.jsonl", rows)
    job_spec = {"evaluation": {"maxNewTokens": limit}} | recipe.pop("job_spec", {})
    return Stages(root, model, source, job_spec, task="predict", **recipe)


def lines(stages, name="predictions.jsonl"):
    def refuse(constant):
        raise ValueError(constant)

    text = (stages.workspace.results / name).read_text(encoding="utf-8")
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def after_answers(count, action, patch=setattr):
    """Has `action` happen when this process has finished that many answers. Returns the list of their rows."""
    real, rows = predict.Meetings.bring, []

    def bring(meetings, row, *arguments):
        real(meetings, row, *arguments)
        rows.append(row)
        if len(rows) == count:
            action()

    patch(predict.Meetings, "bring", bring)
    return rows


def is_told_to_stop_on_rank_1():
    import torch

    predict_meetings._MEETING_SECONDS = 0  # so that ranks also meet in mid-generation
    after_answers(5, lambda: torch.distributed.get_rank() == 1 and terminate())


def needs_two_gpus_for_a_copy():
    predict_meetings._MEETING_SECONDS = 0
    predict.gpus_per_copy = lambda *_: 2
    os.environ["SLURMD_NODENAME"] = "node1"
