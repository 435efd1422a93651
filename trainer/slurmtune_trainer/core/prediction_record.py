"""The files of a finished prediction. `slurmtune pull` checks them too, and so this needs only pydantic."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from slurmtune_api.base import Model
from slurmtune_trainer.core.files import manifest_damage

PREDICTIONS_FILE, DETAILS_FILE, RECORD_FILE = "predictions.jsonl", "details.jsonl", "predictions.json"


class PredictionRecord(Model):
    """predictions.json, which is written last."""

    format: Literal[1] = 1
    sizes: dict[str, int]
    capped: int
    """Answers that reached the limit on new tokens."""


def read_record(folder: Path) -> PredictionRecord | None:
    try:
        return PredictionRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def finished(folder: Path) -> PredictionRecord | None:
    """The record, if the folder's predictions are whole."""
    record = read_record(folder)
    return record if record and not manifest_damage(folder, record.sizes) else None
