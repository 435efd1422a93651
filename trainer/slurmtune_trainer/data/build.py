"""Finds a recipe's tokens in the cache, or has them written there."""

import logging
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer import fingerprint
from slurmtune_trainer.data.blocks import blocks_needed
from slurmtune_trainer.data.sources import stamp_of
from slurmtune_trainer.data.spool import Spool, spool_examples
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.data.tally import check_enough
from slurmtune_trainer.files import publishing
from slurmtune_trainer.integrity import is_whole
from slurmtune_trainer.origin import Origin

log = logging.getLogger(__name__)


def tokens_of(
    recipe: Recipe,
    origin: Origin,
    cache: Path,
    busy: Callable[[str], None],
    *,
    scoring_only: bool = False,
    most_blocks: int | None = None,
) -> Tokens:
    """With `scoring_only`, all rows are held out."""
    scoring_only = scoring_only or recipe.task == "evaluate"
    settings = fingerprint.settings_digest(origin, cache)

    def key_of(rows: str) -> str:
        return fingerprint.data_key(recipe, rows, settings, scoring_only)

    def written(key: str, spool: Spool | None, blocks: int | None = None) -> Path:
        if not is_whole(folder := cache / "tokens" / key, "tokens"):
            busy("tokenising")
            from slurmtune_trainer.data.writer import Writer  # tokens that are cached need no Transformers

            with publishing(folder, with_manifest=True) as draft:
                writer = Writer(draft, recipe, origin, bool(spool and spool.has_tools), scoring_only)
                if spool:
                    writer.write_examples(spool)
                writer.finish(key if spool else key_of(writer.write_blocks(blocks)))
        return folder

    busy("reading the data")
    if recipe.task == "pretrain":
        # A huge source is not read to learn that it is unchanged: its files' stamps say so.
        blocks = None if scoring_only else min(filter(None, [blocks_needed(recipe), most_blocks]), default=None)
        sources = [[stamp_of(dataset) or uuid.uuid4().hex, dataset.choices()] for dataset in recipe.datasets]
        tokens = Tokens(written(key_of(digest([sources, blocks])), None, blocks))
    else:
        with tempfile.TemporaryFile(dir=cache) as file:
            is_dpo = recipe.task == "dpo"
            pairs = {"prefer_pairs": is_dpo or scoring_only, "need_pairs": is_dpo and not scoring_only}
            spool = spool_examples(recipe.datasets, file, **pairs)
            tokens = Tokens(written(key_of(_rows_digest(recipe, spool)), spool))
    for cause, count in tokens.contents.skipped.items():
        log.warning("Skipped %d rows, the first at %s: %s", count, tokens.contents.first_skipped[cause], cause)
    check_enough(tokens.contents, recipe.data, scoring_only)
    return tokens


def _rows_digest(recipe: Recipe, spool: Spool) -> str:
    """With shares, it matters which source a row is from."""
    return digest([spool.digest, spool.counts]) if any(dataset.share for dataset in recipe.datasets) else spool.digest
