"""Downloads a task's rows, or reads them from the user's files, and saves the splits that it uses."""

import json
import tempfile
from functools import partial
from pathlib import Path

from datasets import DatasetDict
from lm_eval.api.task import ConfigurableTask

from slurmtune_api.base import digest
from slurmtune_trainer.core.errors import InputError, as_stage_error, first_line
from slurmtune_trainer.core.files import atomic_write, discard, link_tree, manifest_damage, read_manifest
from slurmtune_trainer.core.offline import IF_NO_NETWORK, not_fetched, offline_copies
from slurmtune_trainer.hub.client import call_hub

_DOWNLOAD = ConfigurableTask.download  # harness.load replaces it
_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")


def save_rows(task: ConfigurableTask, folder: Path, copies: Path | None = None) -> None:
    """With `copies`, rows from the network are also kept there, for offline jobs."""
    config, source = task.config, task.DATASET_PATH
    options = json.dumps(config.dataset_kwargs, sort_keys=True, default=str)
    # A task's own code finds what it loads in the cache of `datasets`.
    is_remote = source and not config.custom_dataset and ("://" in options or not _is_local(source))
    splits = [config.test_split, config.validation_split, config.training_split, task.fewshot_cfg.split]
    name = digest([config.task, source, task.DATASET_NAME, options, splits])
    if is_remote and (fetched := offline_copies()):
        if not (manifest := read_manifest(fetched / name)) or manifest_damage(fetched / name, manifest):
            raise not_fetched(f"The task {config.task}")
        link_tree(fetched / name, folder)
        return
    _save_rows(task, folder)
    if is_remote and copies:
        with atomic_write(copies / name, partial(discard, copies / name), with_manifest=True) as draft:
            link_tree(folder, draft)


def _is_local(source: str) -> bool:
    return source in _FILE_FORMATS or source.startswith(("/", ".")) or Path(source).exists()


def _save_rows(task: ConfigurableTask, folder: Path) -> None:
    config, source = task.config, task.DATASET_PATH
    options = config.dataset_kwargs or {}
    # For local files, the cache of `datasets` goes by dates, and would miss an edit that keeps them.
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache_dir:
        if config.custom_dataset:
            _DOWNLOAD(task, options)
        elif not source:
            raise InputError("InvalidBenchmark", f"The task {config.task} names no rows. Set its dataset_path.")
        elif _is_local(source):
            _read_files(task, options | {"cache_dir": cache_dir})
        else:
            call_hub("Dataset", source, partial(_download, task, options))
        DatasetDict({split: task.dataset[split] for split in _splits_of(task)}).save_to_disk(folder)


def _read_files(task: ConfigurableTask, options: dict[str, object]) -> None:
    try:
        _DOWNLOAD(task, options)
    except Exception as error:
        if as_stage_error(error):
            raise
        name = task.config.task
        if isinstance(error, OSError):
            message = f"The rows of the task {name} are out of reach: {first_line(error)}. Check its data_files."
            raise InputError("DatasetNotFound", message + f" {IF_NO_NETWORK}" * ("://" in str(options))) from error
        message = f"The rows of the task {name} do not read as {task.DATASET_PATH}. The log has the cause."
        raise InputError("InvalidDataset", message) from error


def _download(task: ConfigurableTask, options: dict[str, object]) -> None:
    try:
        _DOWNLOAD(task, options)
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
        message = f"{task.DATASET_PATH} is loaded by a script, which `datasets` no longer runs. Choose another task."
        raise InputError("InvalidBenchmark", message) from error


def _splits_of(task: ConfigurableTask) -> list[str]:
    if type(task) is not ConfigurableTask:  # its code may read any split
        return list(task.dataset)
    config = task.config
    needed = filter(None, [config.test_split or config.validation_split, task.fewshot_cfg.split])
    if missing := next((split for split in needed if split not in task.dataset), None):
        present = ", ".join(map(str, task.dataset))[:100]
        raise InputError(
            "InvalidBenchmark", f"The rows of the task {config.task} have no split {missing}, but {present}."
        )
    named = (config.test_split, config.validation_split, config.training_split, task.fewshot_cfg.split)
    return [split for split in task.dataset if split in named] or list(task.dataset)
