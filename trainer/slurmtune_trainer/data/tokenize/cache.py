"""Loads a recipe's tokenized data from the cache, tokenizing it first on a miss."""

import logging
import tempfile
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.files import atomic_write
from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.sources.dataset import stamp_of
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.data.tokenize.blocks import blocks_needed
from slurmtune_trainer.data.tokenize.row_counter import check_enough
from slurmtune_trainer.data.tokenize.spool import Spool, spool_examples
from slurmtune_trainer.hub import fingerprint
from slurmtune_trainer.hub.model_files import ModelFiles

log = logging.getLogger(__name__)
# In a folder's name, not in fingerprints. Raise it when the same inputs would give a folder other files or tokens.
_FOLDER_VERSION = 2


def tokenized(
    recipe: Recipe,
    kind: RowKind,
    files: ModelFiles,
    cache: Path,
    set_activity: Callable[[str], None],
    *,
    scoring_only: bool = False,
    max_blocks: int | None = None,
    has_thinking: bool | None = None,
    prompting: Prompting | None = None,
) -> TokenizedData:
    """With `scoring_only`, all rows are held out. `has_thinking` overrides what the rows say of it. With
    `prompting`, a row needs only a prompt."""
    scoring_only = scoring_only or not recipe.trains
    settings = fingerprint.settings_digest(files, cache)

    def key_of(rows: str) -> str:
        rows = digest([rows, "prompts", prompting.context]) if prompting else rows
        return fingerprint.data_key(recipe, kind, rows, settings, scoring_only)

    def written(key: str, spool: Spool | None, blocks: int | None = None) -> Path:
        found = spool and [spool.items_digest, [[one.format, one.warnings()] for one in spool.findings]]
        thinking = bool(spool and spool.has_thinking) if has_thinking is None else has_thinking
        if not is_intact(folder := cache / "tokens" / digest([_FOLDER_VERSION, key, found, thinking]), "tokens"):
            set_activity("tokenising")
            from slurmtune_trainer.data.tokenize.writer import DataWriter  # tokens that are cached need no Transformers

            has_tools = bool(spool and spool.has_tools)
            with (
                atomic_write(folder, with_manifest=True) as draft,
                closing(DataWriter(draft, recipe, kind, files, has_tools, thinking, scoring_only, prompting)) as writer,
            ):
                if spool:
                    writer.write_examples(spool, key)
                else:
                    writer.write_blocks(blocks, key_of)
        return folder

    set_activity("reading the data")
    if kind == "blocks":
        # The key comes from the files' sizes, times or ETags, so that a cache hit reads none of a huge source.
        blocks = None if scoring_only else min(filter(None, [blocks_needed(recipe), max_blocks]), default=None)
        sources = [[stamp_of(dataset) or uuid.uuid4().hex, dataset.choices()] for dataset in recipe.datasets]
        tokens = TokenizedData(written(key_of(digest([sources, blocks])), None, blocks))
    else:
        with tempfile.TemporaryFile(dir=cache) as file:
            # A run of any task is scored on conversations and on pairs.
            read_as = "conversations" if scoring_only else kind
            spool = spool_examples(recipe.datasets, file, read_as, prefer_pairs=scoring_only, prompting=prompting)
            tokens = TokenizedData(written(key_of(_rows_digest(recipe, spool)), spool))
    for cause, count in tokens.contents.skipped.items():
        log.warning("Skipped %d rows, the first at %s: %s", count, tokens.contents.first_skipped[cause], cause)
    check_enough(tokens.contents, recipe.data, scoring_only)
    return tokens


def _rows_digest(recipe: Recipe, spool: Spool) -> str:
    """With shares, it matters which source a row is from."""
    return digest([spool.digest, spool.counts]) if any(dataset.share for dataset in recipe.datasets) else spool.digest
