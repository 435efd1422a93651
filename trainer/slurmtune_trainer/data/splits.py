"""Which of a folder's files hold rows, and which split each belongs to. The rules are those of `datasets`."""

import logging
import re
from pathlib import PurePosixPath

from slurmtune_trainer.data.readers import ENDINGS, kind_of
from slurmtune_trainer.errors import InputError

log = logging.getLogger(__name__)

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS = {word: split for split, words in _KEYWORDS.items() for word in words}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_NOT_ROWS = re.compile(
    r"(readme|license)(\.\w+)?|(config|state|dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow|_success"
)


def may_hold_rows(path: str) -> bool:
    return not _NOT_ROWS.fullmatch(PurePosixPath(path).name.lower())


def files_of_split(folder: str, paths: list[str], split: str) -> list[str]:
    """`paths` are relative to the folder."""
    visible = [path for path in sorted(paths) if may_hold_rows(path) and not re.search(r"(^|/)(\.|__)", path)]
    splits = {path: _split_of(path, split) for path in visible if kind_of(path) in ENDINGS}
    if not splits:
        raise InputError("InvalidDataset", f"{folder} has no data files. Their names end in {', '.join(ENDINGS)}.")
    if not any(splits.values()):
        splits = dict.fromkeys(splits, "train")
    if not (chosen := [path for path in splits if splits[path] == _SPLITS.get(split, split)]):
        names = ", ".join(sorted({name for name in splits.values() if name}))
        raise InputError("InvalidDataset", f"{folder} has no split {split}. It has {names}.")
    if others := [path for path in visible if not splits.get(path)]:
        log.warning("%s: not read, as no data file or in no split (%d): %s", folder, len(others), ", ".join(others[:9]))
    return chosen


def _split_of(path: str, wanted: str) -> str | None:
    if shard := _SHARD.match(path):
        return _SPLITS.get(shard[1], shard[1])
    # A folder's name outranks the names of the files in it.
    for part in path.split("/"):
        if wanted not in _SPLITS and part.partition(".")[0] == wanted:
            return wanted
        if found := [_SPLITS[word] for word in re.split(r"[-._ 0-9]+", part.lower()) if word in _SPLITS]:
            return found[0]
    return None
