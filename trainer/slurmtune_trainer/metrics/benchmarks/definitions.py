"""Finds the YAML files that define a benchmark. Only prepare searches lm-eval's own, of which there are thousands."""

import difflib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import lm_eval.tasks
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from slurmtune_api.base import Json
from slurmtune_api.benchmarks import Benchmark
from slurmtune_trainer.core.errors import InputError, as_stage_error
from slurmtune_trainer.metrics.benchmarks.snapshot import Definition, checksum

Index = dict[str, Entry]
_BUILT_IN = Path(lm_eval.tasks.__file__).resolve().parent
_FUNCTION = re.compile(rb"""!function\s+["']?([\w.-]+)\.\w+""")


def find(benchmark: Benchmark) -> Definition:
    own = _own_index(Path(benchmark.source), benchmark.task) if benchmark.source else {}
    files = dict.fromkeys(path.resolve() for path in _yaml_files(benchmark.task, own, ()))
    own_files = [read for path in files if not path.is_relative_to(_BUILT_IN) for read in _files_read_by(path)]
    return Definition(
        yaml_files=[str(path.relative_to(_BUILT_IN) if path.is_relative_to(_BUILT_IN) else path) for path in files],
        own_files={str(path): checksum(path) for path in own_files},
    )


def manager_for(definition: Definition) -> TaskManager:
    manager = TaskManager(include_defaults=False)
    for file in definition.yaml_files:
        _add(_BUILT_IN / file, manager.task_index)
    return manager


def _add(path: Path, index: Index) -> None:
    TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, index)


@functools.cache
def _built_in_index(folder: Path) -> Index:
    index: Index = TaskIndex.build([folder])
    return index


def _own_index(source: Path, name: str) -> Index:
    if not source.exists():
        raise InputError("BenchmarkNotFound", f"{source} does not exist. Correct the source of the benchmark {name}.")
    # The members of a group may be defined beside it.
    paths = sorted(source.rglob("*.y*ml")) if source.is_dir() else [source, *sorted(source.parent.glob("*.y*ml"))]
    index: Index = {}
    errors: dict[Path, Exception] = {}
    for path in dict.fromkeys(path for path in paths if ".ipynb_checkpoints" not in path.parts):
        try:
            _add(path, index)
        except Exception as error:  # any YAML file may be there, so this matters only if the task is not found
            errors[path] = error
    if source in errors or (errors and source.is_dir() and name not in index):
        path, cause = next(iter(errors.items()))
        mark = getattr(cause, "problem_mark", None)
        missing = isinstance(cause, FileNotFoundError) and f"includes {cause.filename}, which does not exist"
        problem = f"is not valid YAML at line {mark.line + 1}" if mark else missing or "defines no task or group"
        raise as_stage_error(cause) or InputError("InvalidBenchmark", f"{path} {problem}. It should define {name}.")
    if name not in index:
        defined = ", ".join(map(str, list(index)[:5]))[:200] or "none"
        raise InputError("BenchmarkNotFound", f"{source} defines no task {name}, but {defined}. Correct task.")
    return index


def _yaml_files(name: str, own: Index, groups: tuple[str, ...]) -> Iterator[Path]:
    """`groups` are those that led here."""
    if name in groups:
        raise InputError("InvalidBenchmark", f"The group {name} is a member of itself. Rename it.")
    if not (entry := own.get(name) or _built_in_index(_BUILT_IN).get(name)):
        close = difflib.get_close_matches(name, map(str, [*own, *_built_in_index(_BUILT_IN)]))
        advice = f"Did you mean {' or '.join(close)}?" if close else "For a task of your own, set source."
        raise InputError("BenchmarkNotFound", f"lm-eval has no task or group {name}. {advice}")
    if entry.kind == Kind.TAG:
        yield from _files_of_members({"task": sorted(entry.tags)}, own, (*groups, name))
    else:
        yield entry.yaml_path
        yield from _files_of_members(entry.cfg, own, (*groups, name))


def _files_of_members(config: Json, own: Index, groups: tuple[str, ...]) -> Iterator[Path]:
    # Checked here, since some of these tasks run code as soon as they are loaded.
    if config.get("unsafe_code", False) is not False:
        message = f"The benchmark {groups[0]} runs code that the model writes, and a job is no sandbox. Choose another."
        raise InputError("InvalidBenchmark", message)
    for member in members if isinstance(members := config.get("task"), list) else []:
        if isinstance(member, dict):  # it changes the task or group of its name, or else defines a new one
            yield from _files_of_members(member, own, groups)
            member = member.get("group") or member.get("task")
            if member not in own and member not in _built_in_index(_BUILT_IN):
                continue
        yield from _yaml_files(member, own, groups)


def _files_read_by(path: Path) -> Iterator[Path]:
    """A YAML file itself, the Python files of its functions, and the same for all that it includes."""
    yield path
    modules = (f"{module.decode().replace('.', '/')}.py" for module in _FUNCTION.findall(path.read_bytes()))
    yield from (file for module in modules if (file := path.parent / module).is_file())
    included = load_yaml(path, resolve_func=False, recursive=False).get("include", [])
    for name in included if isinstance(included, list) else [included]:
        yield from _files_read_by((path.parent / name).resolve())
