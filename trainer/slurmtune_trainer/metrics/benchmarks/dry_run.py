"""Takes a benchmark's snapshot, and evaluates it with a stand-in for the model, so that mistakes cost no GPU time."""

import hashlib
import json
import logging
import uuid
from functools import partial
from importlib.metadata import version
from pathlib import Path

from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.utils import normalize_gen_kwargs

from slurmtune_api.base import Json, digest
from slurmtune_api.benchmarks import Benchmark
from slurmtune_trainer.core.errors import InputError, as_stage_error, first_line, raised_at
from slurmtune_trainer.core.files import atomic_write, remove, temporary_path
from slurmtune_trainer.core.offline import copies_in
from slurmtune_trainer.metrics.benchmarks import definitions, harness, scores
from slurmtune_trainer.metrics.benchmarks.rows import save_rows
from slurmtune_trainer.metrics.benchmarks.snapshot import Contents, Snapshot

log = logging.getLogger(__name__)
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1, "min_new_tokens": 0}
_HARMLESS = ("until", "max_gen_toks", "temperature", "top_p", "top_k", "min_p")  # the last four need do_sample


def take_snapshot(benchmark: Benchmark, cache: Path, for_offline: bool = False) -> str:
    draft = Snapshot(temporary_path(Snapshot.under(cache, benchmark.task).folder, uuid.uuid4().hex))
    draft.folder.mkdir(parents=True)
    try:
        key = _fill(draft, benchmark, cache, for_offline)
        with atomic_write(Snapshot.under(cache, key).folder, with_manifest=True) as target:
            draft.folder.rename(target)
        return key
    except Exception as error:
        log.info("The benchmark %s cannot be used", benchmark.task, exc_info=error)
        if as_stage_error(error):
            raise
        raise _explained(benchmark, error) from error
    finally:
        remove(draft.folder)


def _fill(draft: Snapshot, benchmark: Benchmark, cache: Path, for_offline: bool) -> str:
    save = partial(save_rows, copies=copies_in(cache.absolute()) if for_offline else None)
    definition = definitions.find(benchmark)
    with harness.session(benchmark, cache, heartbeat=lambda: None):
        loaded = harness.load(benchmark, definition, draft, save)
        for task in loaded.tasks.values():
            _check_task(task)
        results = harness.evaluate(benchmark, loaded, _StandIn(loaded.tasks))
    draft.write(contents := Contents(definition=definition, metric=scores.choose_metric(benchmark, loaded, results)))
    return digest([version("lm_eval"), benchmark.choices(), contents.wire(), _questions_digest(results)])


def _questions_digest(results: Json) -> str:
    """Covers each row that is asked, and its prompts, which hold the examples."""
    sha256 = hashlib.sha256()
    for task, samples in results["samples"].items():
        for sample in samples:
            parts = [task, sample["doc_hash"], sample["target_hash"], sample["arguments"]]
            sha256.update(json.dumps(parts, sort_keys=True).encode())
    return sha256.hexdigest()


def _check_task(task: ConfigurableTask) -> None:
    if getattr(task, "MULTIMODAL", False):
        raise InputError("InvalidBenchmark", f"The task {task.task_name} needs images or sound. Choose another.")
    if (examples := task.get_config("num_fewshot")) and examples > len(task.fewshot_docs() or []):
        message = f"The task {task.task_name} has too few rows for {examples} examples. Lower numFewshot."
        raise InputError("InvalidBenchmark", message)
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results or type(task) is not ConfigurableTask:
        return
    # lm-eval marks a question wrong if its target is none of its choices, so every model would score 0.
    target_of = task.doc_to_text if task.multiple_input else task.doc_to_target
    if not any(_is_among(target_of(row), task.doc_to_choice(row)) for row in task.task_docs):
        message = f"No doc_to_target of the task {task.task_name} is a choice, or the number of one. Correct it."
        raise InputError("InvalidBenchmark", message)


def _is_among(target: object, choices: list[str]) -> bool:
    return isinstance(target, list) or target in choices or target in range(len(choices))


def _explained(benchmark: Benchmark, error: Exception) -> InputError:
    if isinstance(error, ImportError):
        message = f"The benchmark {benchmark.task} needs another package: {first_line(error)}. Use a runtime with it."
        return InputError("PackageMissing", message)
    # Other errors may quote a row.
    is_safe = isinstance(error, TemplateError | SyntaxError | AttributeError | TypeError | OSError)
    cause = (
        f"{type(error).__name__}: {first_line(error)}" if is_safe else f"{type(error).__name__} at {raised_at(error)}"
    )
    return InputError("InvalidBenchmark", f"The benchmark {benchmark.task} fails with {cause}. The log has more.")


class _StandIn(LM):  # type: ignore[misc]
    """Gives right, near and empty answers in turn, to show the range of each metric."""

    tokenizer_name = ""

    def __init__(self, tasks: dict[str, ConfigurableTask]) -> None:
        super().__init__()
        self._tasks = tasks

    def apply_chat_template(self, chat_history: list[Json], add_generation_prompt: bool = True) -> str:
        return json.dumps([chat_history, add_generation_prompt])

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        for request in requests:
            if not (isinstance(text := request.args[1], str) and text):
                where = f"Question {request.doc_id + 1} of the task {request.task_name}"
                raise InputError("InvalidBenchmark", f"{where} has a target or a choice that is no text. Correct it.")
        return [(-1.0 - number % 3, number % 3 == 0) for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return list(map(self._answer, requests))

    def _answer(self, request: Instance) -> str:
        prompt, options = request.args
        for name, value in normalize_gen_kwargs(options).items():
            if name not in _HARMLESS and value != _GREEDY.get(name):
                message = f"The task {request.task_name} generates with {name}={value}, and benchmarks only greedily."
                raise InputError("InvalidBenchmark", f"{message} Choose another, or change its generation_kwargs.")
        target = self._tasks[request.task_name].doc_to_target(request.doc)
        right = target[0] if target and isinstance(target, list) else target
        return str((right, prompt[-200:], "")[request.doc_id % 3])
