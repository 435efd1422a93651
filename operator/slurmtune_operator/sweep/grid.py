"""From a sweep's parameters to its runs: their values, names and specs."""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain, combinations, product
from typing import Any, NamedTuple

from pydantic import ValidationError

from slurmtune_api.advice import explain_error
from slurmtune_api.base import describe_error, digest
from slurmtune_api.display import format_value
from slurmtune_api.evaluation import MOST_GATE_RULES, GateRule
from slurmtune_api.placement import Scheduling
from slurmtune_api.recipe import TASK_DEFAULTS
from slurmtune_api.run import RunSpec
from slurmtune_api.sweep import ALL_REWARDS, MOST_RUNS, FineTuneSweep, SweepSpec

Values = dict[str, Any]
_LONGEST_NAME = 100
_SHORT_FIELDS = {"learningRate": "lr", "batchSize": "batch", "weightDecay": "decay"}
_TOKEN_FIELDS = ("source", "fromRun", "tokenizer", "chatTemplate", "chatTemplateKwargs", "addTokens")
_CHANGE_THE_TOKENS = tuple(f"model.{field}" for field in _TOKEN_FIELDS)
_CHANGE_THE_LOSS = (*_CHANGE_THE_TOKENS, "task", *TASK_DEFAULTS, "datasets", "data")  # spec.x has task x's settings
_KEEP_THE_ROWS = re.compile(r"datasets\[\d+\]\.share|data\.maxSkipped")
_ONLY_FOR_TRAINING = ("rft.samples", "rft.temperature")  # the held-out reward is that of greedy answers


class InvalidSweepError(ValueError):
    pass


class Point(NamedTuple):
    name: str
    values: Values
    spec: RunSpec


def points(sweep: FineTuneSweep, begun: Iterable[Values] = ()) -> list[Point]:
    """A random search keeps what it has `begun`, whatever values are added later."""
    spec, template = sweep.spec, sweep.spec.template.choices()
    if sweep.unreadable:
        raise InvalidSweepError(sweep.unreadable)
    _check_parameters(spec)
    lists = {parameter.path: parameter.values for parameter in spec.parameters}
    size, most = math.prod(map(len, lists.values())), spec.max_runs or MOST_RUNS
    if size <= most:
        chosen = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    elif spec.search == "grid":
        sizes = " x ".join(f"{len(values)} of {path}" for path, values in lists.items())
        problem = f"The grid has {size:,} runs ({sizes}), and may have {most:,}."
        raise InvalidSweepError(f"{problem} Take values out, or set search to random.")
    else:
        _check_each_value(template, lists)
        kept = [old for old in begun if old.keys() == lists.keys() and all(old[p] in lists[p] for p in lists)]
        chosen = _distinct(chain(kept, _draws(lists, spec.seed)), max(most, len(kept)))
    found = [Point(_name(sweep.metadata.name, values), values, _spec(template, values, spec)) for values in chosen]
    if len({point.name for point in found}) < len(found):
        raise InvalidSweepError("Two combinations would give their runs one name. Write each value in one way only.")
    repositories = Counter(point.spec.output.hub.repo for point in found if point.spec.output.hub)
    if shared := next((repository for repository, count in repositories.items() if count > 1), None):
        raise InvalidSweepError(f"Several runs would overwrite {shared}. Take output.hub out, and push the best alone.")
    return found


def overlaps(path: str, *others: str) -> bool:
    """Whether the path lies within one of the others, or holds one."""
    return any(_share_a_branch(_steps(path), _steps(other)) for other in others)


def caveats(spec: SweepSpec) -> Iterator[str]:
    """Why the leaderboard may mean less than it seems to."""
    paths, template = [one.path for one in spec.parameters if not _KEEP_THE_ROWS.fullmatch(one.path)], spec.template
    rows = ["evaluation.datasets"] if template.evaluation.datasets else ["evaluation.datasets", "datasets", "data"]
    if any(overlaps(path, *rows) for path in paths):
        yield "The runs are scored on different rows. To compare them, set evaluation.datasets in the template."
    elif template.data.holdout_rows == 0 and not template.evaluation.datasets and template.trains:
        yield "No rows are held out, so no run gets a score."
    if spec.objective == "teacher.kl" and any(overlaps(path, "distill") for path in paths):
        yield "teacher.kl compares only runs with one teacher, onPolicy and maxNewTokens. Choose another objective."
    is_reward = spec.objective in (ALL_REWARDS, *(reward.name for reward in template.rft.rewards))
    if is_reward and any(overlaps(path, ALL_REWARDS) for path in paths):
        yield "The runs have different rewards. To compare them, make one of evaluation.graders the objective."
    is_per_token = not (is_reward or spec.objective.endswith("Calls"))
    if is_per_token and any(overlaps(path, *_CHANGE_THE_TOKENS) for path in paths):
        yield f"{spec.objective} is per token, so it compares only models that have one tokenizer and template."


def _check_parameters(spec: SweepSpec) -> None:
    for name in spec.qos:
        try:
            Scheduling(qos=name)
        except ValidationError as error:
            raise InvalidSweepError(f"{name[:100]!r} is wrong in {describe_error(error.errors()[0])}.") from error
    for one, other in combinations([parameter.path for parameter in spec.parameters], 2):
        if overlaps(one, other):
            raise InvalidSweepError(f"The parameters {one} and {other} set the same field. Keep one.")
    for parameter in spec.parameters:
        path = parameter.path
        if len(set(map(digest, parameter.values))) < len(parameter.values):
            raise InvalidSweepError(f"The parameter {path} lists a value twice.")
        if path == "suspend" or (spec.qos and path == "scheduling.qos"):
            raise InvalidSweepError(f"The parameter {path} is the sweep's own to set. Take it out.")
        keeps_it = _KEEP_THE_ROWS.fullmatch(path) or path in _ONLY_FOR_TRAINING
        if spec.early_stopping and overlaps(path, *_CHANGE_THE_LOSS) and not keeps_it:
            problem = f"The parameter {path} changes what the held-out loss measures."
            raise InvalidSweepError(f"{problem} Turn earlyStopping off.")


def _check_each_value(template: Values, lists: dict[str, list[Any]]) -> None:
    """Also those that no draw picks. What is wrong only in a combination shows when that is drawn."""
    for path, values in lists.items():
        for value in values:
            try:
                _validated(template, {path: value})
            except ValidationError as error:
                if own := [found for found in error.errors() if found["type"] != "value_error"]:
                    raise _refusal({path: value}, explain_error(own[0], RunSpec)) from error


def _draws(lists: dict[str, list[Any]], seed: int) -> Iterator[Values]:
    rng = random.Random(seed)
    while True:  # only random() gives the same numbers in every release of Python
        yield {path: values[int(rng.random() * len(values))] for path, values in lists.items()}


def _distinct(candidates: Iterator[Values], count: int) -> list[Values]:
    found: dict[str, Values] = {}
    while len(found) < count:
        found.setdefault(digest(values := next(candidates)), values)
    return list(found.values())


def _spec(template: Values, values: Values, sweep: SweepSpec) -> RunSpec:
    try:
        spec = _validated(template, values)
    except ValidationError as error:
        place = list((first := error.errors()[0])["loc"])
        blamed = {path: value for path, value in values.items() if _share_a_branch(_steps(path), place)}
        raise _refusal(blamed or values, explain_error(first, RunSpec)) from error
    # The objective becomes a gate rule that any score meets, so that prepare fails if the data cannot measure it.
    gate = spec.evaluation.gate
    if spec.predicts:
        raise _refusal(values, "task: predictions have no score to rank")
    if sweep.objective == ALL_REWARDS:
        return _requiring_rewards(spec, values)
    if not spec.scoring.knows(sweep.objective):
        raise _refusal(values, f"objective: the run has no grader, reward or benchmark named {sweep.objective}")
    of_any_row = () if spec.task in ("rft", "distill") else ("loss", "accuracy")  # theirs may have only prompts
    if sweep.objective in (*of_any_row, *(rule.metric for rule in gate if not rule.dataset)):
        return spec
    if len(gate) < MOST_GATE_RULES:
        spec.evaluation.gate = [*gate, GateRule(metric=sweep.objective, min=0)]
    else:
        spec.evaluation.objective = sweep.objective
    return spec


def _requiring_rewards(spec: RunSpec, values: Values) -> RunSpec:
    if not spec.rft.rewards:
        raise _refusal(values, "objective: the run has no rewards, so name a metric that all runs have")
    gated = {rule.metric for rule in spec.evaluation.gate if not rule.dataset}
    added = [GateRule(metric=reward.name, min=0) for reward in spec.rft.rewards if reward.name not in gated]
    if len(gate := spec.evaluation.gate + added) > MOST_GATE_RULES:
        raise _refusal(values, f"objective: each reward counts among the gate's {MOST_GATE_RULES} rules, so name one")
    spec.evaluation.gate = gate
    return spec


def _validated(template: Values, values: Values) -> RunSpec:
    fields = deepcopy(template)
    for path, value in values.items():
        *parents, last = _steps(path)
        holder: Any = fields
        try:
            for step in parents:
                holder = holder[step] if isinstance(step, int) else holder.setdefault(step, {})
            holder[last] = value
        except (AttributeError, LookupError, TypeError) as error:
            raise _refusal({path: value}, "the template has no such place") from error
    return RunSpec.model_validate(fields, extra="forbid", by_name=False, by_alias=True)


def _refusal(values: Values, cause: str) -> InvalidSweepError:
    settings = " with ".join(f"{path} = {json.dumps(value)[:100]}" for path, value in values.items())
    return InvalidSweepError(f"The parameter {settings} is wrong: {cause}{'' if cause.endswith('?') else '.'}")


def _share_a_branch(one: list[str | int], other: list[str | int]) -> bool:
    return one[: len(other)] == other[: len(one)]


def _steps(path: str) -> list[str | int]:
    return [int(index) if index else field for index, field in re.findall(r"\[(\d+)\]|(\w+)", path)]


def _name(sweep: str, values: Values) -> str:
    words, is_exact = [sweep], True
    for path, value in sorted(values.items()):
        field = next(step for step in reversed(_steps(path)) if isinstance(step, str))
        text = format_value(value)
        word = "-".join(re.findall(r"\d+\.\d+|[a-z0-9]+", text.lower().rstrip("/").rpartition("/")[2]))
        words += [_SHORT_FIELDS.get(field) or re.sub("[^a-z0-9]", "", field.lower()), word]
        is_exact = is_exact and word == text
    name = "-".join(filter(None, words))
    if is_exact and len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9].rstrip('.-')}-{digest(values)[:8]}"
