"""A task's teacher in prepare: it is found, compared with the student, and pinned as the student's own weights are."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.base import digest
from slurmtune_api.recipe import Data, Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import InitialWeights, PlanInputs, TeacherInfo
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.hub import fingerprint, model_files
from slurmtune_trainer.hub.model_files import ModelFiles
from slurmtune_trainer.planning.sampling import trained_sizes
from slurmtune_trainer.stages import resolve
from slurmtune_trainer.stages.lineage import continued
from slurmtune_trainer.tasks.base import task_for

_FIELD = "distill.teacher"
_SHAPE_A_MICRO_BATCH = ("packing", "sharedPrefix")  # both models get the same micro-batches
_ANOTHER = f"Name another model in {_FIELD}, or give a trained adapter as model.adapter or model.fromRun."


class FoundTeacher(NamedTuple):
    recipe: Recipe
    """One that only loads the teacher."""
    files: ModelFiles
    is_base: bool
    shares_weights: bool
    tokens: int | None = None
    """How many both tokenizers have, once they are compared. A plan may have no tokenizer."""
    warnings: tuple[str, ...] = ()


def find_teacher(
    recipe: Recipe, student: ModelFiles, result: str | None, commit: str | None, cache: Path, *, stand_ins: bool = False
) -> FoundTeacher | None:
    """Fetches all but its weights. `result` is the folder that its fromRun stands for.

    With `stand_ins`, a plan has put the base models of runs that are still to be trained in the place of their results.
    """
    if not (model := task_for(recipe).teacher()):
        return None
    is_default = not recipe.distill.teacher
    with _about_the_teacher():
        data = Data(max_length=recipe.data.max_length)
        own = continued(Recipe(task="evaluate", model=model, datasets=recipe.datasets[:1], data=data), result, cache)
        pinned = student.model.name if is_default else commit  # the Hub's cache names a folder after its commit
        files = model_files.find(own.model, pinned)
    is_base = files.model.resolve() == student.model.resolve() and not (files.adapter or recipe.model.from_scratch)
    # qlora does not quantise a named teacher, which can therefore teach its own 4-bit copy.
    is_base = is_base and (is_default or not (stand_ins or recipe.tuning == "qlora"))
    if is_base and not (student.adapter or stand_ins):
        cause = (
            f"{_FIELD} is not set, and the model has no adapter to switch off" if is_default else "it is the student"
        )
        raise InputError("InvalidTeacher", f"The teacher would have nothing to teach: {cause}. {_ANOTHER}")
    shares_weights = is_base and recipe.tuning != "full" and not _changes_its_base(student.adapter)
    return FoundTeacher(own, files, is_base, shares_weights)


def _changes_its_base(adapter: Path | None) -> bool:
    """Whether the model differs from its base even with this adapter switched off."""
    settings = json.loads((adapter / "adapter_config.json").read_bytes()) if adapter else {}
    rewrites = settings.get("init_lora_weights", True) not in (True, False, "gaussian")
    return bool(rewrites or settings.get("bias", "none") != "none" or settings.get("layer_replication"))


def with_teacher(inputs: PlanInputs, teacher: FoundTeacher | None, cache: Path) -> PlanInputs:
    """Refuses a teacher that has too few embeddings or positions for the student's rows."""
    if not teacher:
        return inputs
    with _about_the_teacher():
        shape = inputs.shape if teacher.shares_weights else resolve.shape_of(teacher.recipe, teacher.files, cache)
    vocabulary = min(teacher.tokens or shape.vocabulary, inputs.shape.vocabulary)
    longest, warnings = max(inputs.sizes.longest, trained_sizes(inputs).longest), list(teacher.warnings)
    if shape.vocabulary < vocabulary:
        found = f"The teacher has {shape.vocabulary} embeddings, and the student has {vocabulary} tokens."
        raise InputError("InvalidTeacher", f"{found} Choose a teacher of the student's own family.")
    new_tokens = task_for(inputs.recipe).max_new_tokens
    most = min(inputs.recipe.data.max_length + new_tokens, inputs.shape.positions or math.inf)
    if shape.positions and most > shape.positions:
        advice = f"Keep data.maxLength{' plus distill.maxNewTokens' * bool(new_tokens)} within that."
        raise InputError("InvalidTeacher", f"The teacher has only {shape.positions} positions. {advice}")
    if shape.context and longest > shape.context and not teacher.shares_weights:
        warnings.append(f"A row and its answer reach {longest} tokens, and the teacher's context is {shape.context}.")
    ruled_out = {name: f"the teacher: {why}" for name, why in shape.unsupported.items() if name in _SHAPE_A_MICRO_BATCH}
    changes = {"unsupported": ruled_out | inputs.shape.unsupported, "warnings": warnings + inputs.shape.warnings}
    info = TeacherInfo(
        recipe=teacher.recipe,
        shape=shape,
        vocabulary=vocabulary,
        is_base=teacher.is_base,
        shares_weights=teacher.shares_weights,
    )
    return inputs.model_copy(update={"teacher": info, "shape": inputs.shape.model_copy(update=changes)})


def compare_tokenizers(teacher: FoundTeacher, recipe: Recipe, student: ModelFiles, data: TokenizedData) -> FoundTeacher:
    """Refuses a teacher with another vocabulary. Gives it back with `tokens` and `warnings`."""
    from slurmtune_trainer.data.tokenize.chat_template import tokenizer_of

    ours = tokenizer_of(student, recipe.model)
    if teacher.shares_weights:
        theirs = ours
    elif model_files.has_tokenizer(teacher.files.tokenizer):
        with _about_the_teacher():
            theirs = tokenizer_of(teacher.files, teacher.recipe.model)
    elif teacher.is_base:
        theirs = ours
    else:
        found = f"{teacher.recipe.model.source} has no tokenizer, so its tokens cannot be compared with the student's."
        raise InputError("InvalidTeacher", f"{found} Save its tokenizer in that folder.")
    own, other = ours.get_vocab(), theirs.get_vocab()
    if differing := [token for token in own | other if own.get(token) != other.get(token)]:
        token = min(differing, key=lambda token: own[token] if token in own else other[token])
        ids = f"{own.get(token, 'unknown')} to the student and {other.get(token, 'unknown')} to the teacher"
        raise InputError(
            "InvalidTeacher",
            f"The teacher has another vocabulary, in {len(differing)} of its tokens: {token[:40]!r} is {ids}. Choose "
            "one of the student's own family, with the same added tokens. Or write its answers with task predict, and "
            "learn those with sft.",
        )
    # Training may have repaired the template, and a teacher that is a run's result has it in that form.
    templates = [data.tokenizer(recipe.model.trust_remote_code).chat_template]
    templates += [] if student.template else [ours.chat_template]
    warning = "The teacher has another chat template, and is shown the student's. See model.chatTemplate."
    has_template = teacher.is_base or theirs.chat_template in templates
    return teacher._replace(tokens=max(own.values()) + 1, warnings=() if has_template else (warning,))


def has_weights(teacher: FoundTeacher | None) -> bool:
    return not teacher or resolve.has_weights(teacher.recipe, teacher.files)


def pin_teacher(
    teacher: FoundTeacher, recipe: Recipe, student: ModelFiles, students_weights: str, cache: Path
) -> tuple[InitialWeights, str]:
    """Fetches its weights. Also returns its part of the fingerprint."""
    with _about_the_teacher():
        weights = resolve.weights_digest(teacher.recipe, teacher.files, cache)
        start = resolve.start_of(teacher.recipe, teacher.files, weights, cache)
    own, students = (_architecture_digest(files, cache) for files in (teacher.files, student))
    is_quantised = (recipe if teacher.shares_weights else teacher.recipe).tuning == "qlora"
    if (weights, own) == (students_weights, students) and (is_quantised or recipe.tuning != "qlora"):
        raise InputError(
            "InvalidTeacher", f"The teacher has the student's own weights, and nothing to teach. {_ANOTHER}"
        )
    return start, digest([weights, own, is_quantised])


def _architecture_digest(files: ModelFiles, cache: Path) -> str:
    """Not of its tokenizer or its template, since it is shown the student's tokens."""
    code = [path for path in model_files.config_files(files.model, files.runs_code) if path.suffix == ".py"]
    return fingerprint.content_digest([files.model / "config.json", *code], cache)


@contextmanager
def _about_the_teacher() -> Iterator[None]:
    """The teacher goes through the student's checks, whose advice names the student's fields."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for field in ("source", "revision", "adapter"):
            message = message.replace(f"model.{field}", f"{_FIELD}.{field}")
        raise InputError(str(error.reason), f"The teacher: {message}") from error
