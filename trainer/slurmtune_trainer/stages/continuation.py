"""Recipes that share their first steps: a run that is made longer, and one that spec.finish cuts short.

Each has a fingerprint and folders of its own. It starts with links to the other's checkpoint, and so trains like any
run that resumes.
"""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe, Training
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import discard, link_tree
from slurmtune_trainer.core.records import Finished, Prepared, load
from slurmtune_trainer.data.sampler import full_steps, rows_to_train
from slurmtune_trainer.runtime.workspace import Workspace

log = logging.getLogger(__name__)


def extended(prepared: Prepared, workspace: Workspace, fingerprint_of: Callable[[Recipe, int], str]) -> Prepared:
    """Takes over the work of a recipe that differs only in its length, or else says why it starts over.

    `fingerprint_of` takes a recipe and its steps, and has this run's data and weights.
    """
    if not prepared.recipe.trains or workspace.is_trained(prepared):
        return prepared
    training, rows = prepared.recipe.training, prepared.sizes.summary.train_rows
    others = [other for other in _earlier(workspace) if not other.finished]
    same_inputs = [
        other
        for other in others
        if other.fingerprint == fingerprint_of(_as_long_as(prepared.recipe, other.recipe.training), other.total_steps)
    ]

    def newest_step(of: Prepared) -> int:
        return workspace.checkpoints(of).newest_step(full_steps(training, rows))

    own_step = newest_step(prepared)
    source = max(same_inputs if prepared.is_extensible else [], key=newest_step, default=None)
    if source and (step := newest_step(source)) > own_step:
        log.info("Going on from step %d of %s, which differs only in its length", step, source.fingerprint)
        _take_over(source, prepared, step, workspace)
        return prepared.model_copy(update={"first_step": step})
    shorter = [other for other in others if _is_shorter(other, prepared) and _has_work(other, workspace)]
    if own_step or not shorter:
        return prepared
    cause = training.why_not_extensible or (
        "the shorter run's checkpoint is gone" if same_inputs else "its rows or its model are not the shorter run's"
    )
    advice = "To build on a result, keep its run, and name it in model.fromRun of a new one."
    return prepared.model_copy(update={"starts_over": f"Training starts over, since {cause}. {advice}"})


def cut_short(whole: Prepared, workspace: Workspace) -> Prepared:
    """The run that ends at the newest checkpoint. The whole run's checkpoints stay, so that it can go on."""
    stored = [other for other in _earlier(workspace) if other.finished and other.finished.whole == whole.fingerprint]
    published = max((other.last_step for other in stored if workspace.of(other).is_trained(other)), default=0)
    if not (step := workspace.checkpoints(whole).newest_step(whole.total_steps) or published):
        raise InputError("NothingToFinish", "No step has been saved yet. Unset spec.finish to train.")
    changes = {
        "fingerprint": digest({"whole": whole.fingerprint, "finishedAt": step}),
        "finished": Finished(whole=whole.fingerprint, step=step),
        "first_step": step,
        "starts_over": None,
    }
    prepared = whole.model_copy(update=changes)
    workspace.fingerprint = prepared.fingerprint
    if not workspace.is_trained(prepared):
        _take_over(whole, prepared, step, workspace)
    workspace.store(workspace.recipe_file, prepared)
    return prepared


def _earlier(workspace: Workspace) -> Iterator[Prepared]:
    files = workspace.results.parent.glob(f"[!.]*/{workspace.recipe_file.name}")
    return filter(None, (load(Prepared, file) for file in sorted(files) if file != workspace.recipe_file))


def _as_long_as(recipe: Recipe, other: Training) -> Recipe:
    training = recipe.training.model_copy(update={"epochs": other.epochs, "max_steps": other.max_steps})
    return recipe.model_copy(update={"training": training})


def _is_shorter(other: Prepared, prepared: Prepared) -> bool:
    """With the same settings, whatever its inputs."""
    settings = {"task", "method", "lora", "training"}
    own = _as_long_as(prepared.recipe, other.recipe.training).model_dump(include=settings)
    lengths = [(one.recipe.training.epochs, one.recipe.training.max_steps) for one in (other, prepared)]
    is_shorter = lengths[0] != lengths[1] and other.total_steps < prepared.total_steps
    return is_shorter and own == other.recipe.model_dump(include=settings)


def _has_work(other: Prepared, workspace: Workspace) -> bool:
    return workspace.of(other).is_trained(other) or bool(workspace.checkpoints(other).steps())


def _take_over(source: Prepared, target: Prepared, step: int, workspace: Workspace) -> None:
    theirs, checkpoints = workspace.of(source), workspace.checkpoints(source)
    paths = [checkpoints.of_step(needed) for needed in sorted(checkpoints.needed_from(step))]
    if _rows_in_use(source) == _rows_in_use(target):  # the layouts that fit, and what was computed for each row
        paths += [path for path in theirs.scratch.glob("[!.]*") if not path.name.startswith("step-")]
    for path in paths:
        _link(path, workspace.scratch / path.name, workspace)
    for taken, folder in theirs.snapshots().items():
        if taken <= step:
            _link(folder, workspace.snapshot(taken), workspace)


def _rows_in_use(prepared: Prepared) -> int:
    rows = prepared.sizes.summary.train_rows
    return min(rows, rows_to_train(prepared.recipe.training, rows))


def _link(source: Path, target: Path, workspace: Workspace) -> None:
    discard(target)
    with workspace.atomic_write(target) as draft:
        link_tree(source, draft)
