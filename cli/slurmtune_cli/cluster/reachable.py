"""The paths on the cluster that something depends on, followed through links and through each result's recipe.json."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice

from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files

_WEIGHTS_OF_A_RESULT = re.compile(r"(.*/[a-z0-9][a-z0-9.-]*/[0-9a-f]{16})/(adapter|model)(/|$)")
# Each prints one record for each path, ended by a zero byte. A result that has gone needs nothing any more.
_RESOLVE = 'exec realpath -mz -- "$@"'
_RECIPE = r"""for path; do
if [ -d "$path" ]; then cat -- "$path/recipe.json" 2>/dev/null | tr -d '\000'; else echo '{}'; fi
printf '\000'; done"""


def reachable(files: Files, results: dict[str, str], paths: dict[str, str]) -> dict[str, str]:
    """All three map a path to who needs it. `results` are runs' folders, and `paths` whatever else is named."""
    reached: dict[str, str] = {}
    followed: set[str] = set()
    while results or paths:
        for folder, text in _ask(files, _RECIPE, results).items():
            paths = dict.fromkeys(paths_in(_parsed(text, folder, results[folder])), results[folder]) | paths
        followed |= set(results)
        paths = {real: paths[path] for path, real in _ask(files, _RESOLVE, paths).items()} | paths
        reached = paths | results | reached
        matches = ((_WEIGHTS_OF_A_RESULT.match(path), who) for path, who in paths.items())
        results, paths = {match[1]: who for match, who in matches if match and match[1] not in followed}, {}
    return reached


def paths_in(document: object) -> Iterator[str]:
    """In any field, so that one which is added later cannot be forgotten."""
    if isinstance(document, dict | list):
        for child in document.values() if isinstance(document, dict) else document:
            yield from paths_in(child)
    elif isinstance(document, str) and document.startswith("/") and "\0" not in document:
        yield document


def _parsed(recipe: str, folder: str, who: str) -> object:
    try:
        return json.loads(recipe)
    except ValueError:
        raise CommandError(
            f"cannot tell what {who} needs, since {folder}/recipe.json is missing or damaged. Nothing was removed. "
            f"Rerun the run of that folder, or delete {who}"
        ) from None


def _ask(files: Files, script: str, paths: Collection[str]) -> dict[str, str]:
    remaining, answers = iter(paths), []
    while batch := list(islice(remaining, 100)):
        answers += files.output(script, *batch).decode(errors="replace").split("\0")[:-1]
    return dict(zip(paths, answers, strict=True))
