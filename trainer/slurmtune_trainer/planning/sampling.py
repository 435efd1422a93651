"""What a task that samples its own answers adds to the plan. docs/rft.md states the method."""

from slurmtune_trainer.core.records import DataSizes, PlanInputs
from slurmtune_trainer.engine.cache_size import cache_bytes
from slurmtune_trainer.tasks.base import SamplingSettings, task_for


def trained_sizes(inputs: PlanInputs) -> DataSizes:
    """Of the rows as a step trains on them: the sampled answers follow one copy of their prompt."""
    sizes, summary = inputs.sizes, inputs.sizes.summary
    if not (sampling := task_for(inputs.recipe).sampling):
        return sizes
    answers, limit = summary.train_rows * sampling.per_prompt * answer_tokens(inputs, sampling), sampling.max_new_tokens
    summary = summary.model_copy(update={"tokens": summary.tokens + answers, "supervised_tokens": answers})
    return DataSizes(summary=summary, longest=sizes.longest_prompt + limit, longest_answer=limit)


def answer_tokens(inputs: PlanInputs, sampling: SamplingSettings) -> int:
    """The length to expect: that of the longest reference. With none, the limit is all that is known."""
    return min(inputs.sizes.longest_answer or sampling.max_new_tokens, sampling.max_new_tokens)


def kv_cache_bytes(inputs: PlanInputs, sampling: SamplingSettings, width: int, prompts: int) -> int:
    token_bytes = 2 * inputs.shape.layers * inputs.shape.keys * width
    lengths = {"prompt_tokens": inputs.sizes.longest_prompt, "new_tokens": sampling.max_new_tokens}
    return cache_bytes(token_bytes, prompts=prompts, samples=sampling.per_prompt, **lengths)
