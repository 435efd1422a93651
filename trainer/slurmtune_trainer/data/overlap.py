"""Warns of scored rows that a model has trained on. A warning is stored as a sentence, so its words are kept here."""

import numpy

from slurmtune_trainer.data.store import TokenizedData

_WORDS = "share their prompt with a training row"


def overlap_warnings(subject: str, scored: TokenizedData, trained: TokenizedData, ending: str) -> list[str]:
    scored_keys, trained_keys = scored.holdout_prompt_keys(), trained.trained_prompt_keys()
    if scored_keys is None or trained_keys is None or not (seen := numpy.isin(scored_keys, trained_keys).sum()):
        return []
    return [f"{seen} of the {len(scored_keys)} {subject} {_WORDS}{ending}"]


def is_about_overlap(warning: str) -> bool:
    return _WORDS in warning
