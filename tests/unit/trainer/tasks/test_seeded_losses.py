"""A seeded run of each task keeps its losses. They are those of release 0.1.0, and changing them needs a reason."""

import json
from pathlib import Path

import pytest

from support.stages import Stages

CASES = {
    "sft": ("alpaca", {}),
    "sft with dropout": ("xlam", {"lora": {"dropout": 0.1}}),
    "sft of all weights": ("alpaca", {"method": "full"}),
    "dpo": ("pairs", {"task": "dpo"}),
    "pretrain": ("texts", {"task": "pretrain", "data": {"maxLength": 64}}),
    "evaluate": ("pairs", {"task": "evaluate"}),
}


def measure(root, model, rows, recipe):
    stages = Stages(root, model, rows, {"evaluation": {"prompts": 0}}, **recipe)
    tuned = stages.finish().scores.tuned
    return [*([] if recipe.get("task") == "evaluate" else stages.losses), tuned.loss, tuned.accuracy]


@pytest.mark.parametrize("case", CASES)
def test_losses_and_scores_are_as_released(request, tmp_path, model, case):
    rows, recipe = CASES[case]
    released = json.loads(Path(__file__).with_name("seeded_losses.json").read_text())[case]
    assert measure(tmp_path, model, request.getfixturevalue(rows), recipe) == pytest.approx(released, abs=5e-4)
