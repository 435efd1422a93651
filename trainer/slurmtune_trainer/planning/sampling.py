"""What a task that samples its own answers adds to the plan. docs/rft.md states the method."""

import math

from slurmtune_trainer.core.records import DataSizes, PlanInputs
from slurmtune_trainer.engine.cache_size import cache_bytes
from slurmtune_trainer.tasks.base import SamplingSettings, task_for


def trained_sizes(inputs: PlanInputs) -> DataSizes:
    """Of the rows as a step trains on them: with the sampled answers, after one copy of their prompt."""
    sizes, summary = inputs.sizes, inputs.sizes.summary
    if not (sampling := task_for(inputs.recipe).sampling):
        return sizes
    answers = round(summary.train_rows * sampling.per_prompt * usual_answer(inputs, sampling))
    counts = {"tokens": summary.tokens - summary.supervised_tokens + answers, "supervised_tokens": answers}
    limit = sampling.max_new_tokens
    return DataSizes(summary=summary.model_copy(update=counts), longest=sizes.longest + limit, longest_answer=limit)


def usual_answer(inputs: PlanInputs, sampling: SamplingSettings) -> float:
    """As long as the references. With none, the limit is all that is known."""
    summary = inputs.sizes.summary
    return min(summary.supervised_tokens / max(summary.train_rows, 1) or math.inf, sampling.max_new_tokens)


def usual_prompt(inputs: PlanInputs) -> float:
    summary = inputs.sizes.summary
    return (summary.tokens - summary.supervised_tokens) / max(summary.train_rows, 1)


def group_cache_bytes(inputs: PlanInputs, sampling: SamplingSettings, width: int) -> int:
    """The KV cache of the longest prompt and its answers."""
    token_bytes = 2 * inputs.shape.layers * inputs.shape.keys * width
    lengths = {"prompt_tokens": inputs.sizes.longest, "new_tokens": sampling.max_new_tokens}
    return cache_bytes(token_bytes, prompts=1, samples=sampling.per_prompt, **lengths)
