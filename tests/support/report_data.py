"""A finished run with made-up numbers, for the report and the model card."""

import json
import math
import random
from dataclasses import replace

from slurmtune_api.evaluation import GateRule
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary, Metrics, Scores
from slurmtune_trainer.core.records import Attempt, LossHistory
from slurmtune_trainer.metrics.records import Answer
from slurmtune_trainer.reporting.report_data import ReportData


def recipe(**changes):
    sources = {"model": {"source": "Qwen/Qwen3-8B"}, "datasets": [{"source": "Salesforce/xlam-function-calling-60k"}]}
    return Recipe.model_validate(sources | changes)


def trained(steps):
    noise = random.Random(0)
    trend = [0.15 + 1.3 * math.exp(-12 * step / steps) for step in range(steps + 1)]
    holdout = {step: trend[step] + 0.04 for step in range(0, steps + 1, max(1, steps // 10))}
    return LossHistory(losses=[loss * noise.lognormvariate(0, 0.15) for loss in trend[1:]], holdout_losses=holdout)


def answers(city, base_right, tuned_right):
    asked = f"What will the weather be in {city} over the next three days?"
    reference = json.dumps([{"name": "get_forecast", "arguments": {"city": city, "days": 3}}])
    said = {True: reference, False: f"I cannot look up the weather in {city}, but a forecast site will have it."}
    shared = {"prompt": f"<|user|>\n{asked}\n<|assistant|>\n", "asked": asked, "reference": reference, "capped": False}
    return tuple(Answer(**shared, answer=said[right], right=right) for right in (base_right, tuned_right))


def _metrics(capped, **values):
    intervals = {metric: [0.96 * value, 1.01 * value + 0.01] for metric, value in values.items()}
    return Metrics.model_validate(values | {"intervals": intervals, "cappedAnswers": capped})


def report_data(**changes):
    usual = ReportData(
        name="qwen3-tools",
        fingerprint="3f9a1c0d5e7b2a64",
        recipe=recipe(training={"epochs": 3}),
        base_model="Qwen/Qwen3-8B",
        data=DataSummary(
            rows=60000,
            train_rows=58812,
            holdout_rows=1000,
            skipped_rows=188,
            tokens=31204411,
            supervised_tokens=3310540,
        ),
        trained=trained(5514),
        scores=Scores(
            base=_metrics(7, loss=1.49, accuracy=0.81, validCalls=0.15, exactCalls=0.1, falseCalls=0.02, chatLoss=0.62),
            tuned=_metrics(1, loss=0.19, accuracy=0.97, validCalls=0.8, exactCalls=0.7, falseCalls=0.06, chatLoss=0.63),
            rows=1000,
            prompts=200,
            samples={"loss": 1000, "accuracy": 1000, "validCalls": 170, "exactCalls": 170, "falseCalls": 30},
        ),
        answers=[
            answers("Oslo", False, True),
            answers("Lima", False, True),
            answers("Pune", True, False),
            answers("Accra", False, False),
        ],
        gate=[GateRule(metric="validCalls", min=0.75), GateRule(metric="chatLoss", worse_by_at_most=0.1)],
        attempts=[
            Attempt(stage="prepare", started=1.79e9, seconds=240, gpus=0, price_per_hour=2.5, exit_code=0),
            Attempt(stage="train", started=1.79e9 + 600, seconds=5400, gpus=8, price_per_hour=2.5, exit_code=76),
            Attempt(stage="train", started=1.79e9 + 7000, seconds=3600, gpus=8, price_per_hour=2.5, exit_code=0),
            Attempt(stage="evaluate", started=1.79e9 + 11000, seconds=1800, gpus=1, price_per_hour=2.5),
        ],
    )
    return replace(usual, **changes)
