"""The rows of one epoch, with each source at its share."""

import logging
from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.errors import InputError

log = logging.getLogger(__name__)
Rows = NDArray[numpy.int_]


def mixed(datasets: Sequence[Dataset], rows_by_source: Sequence[Rows]) -> Rows:
    """Sources without a share are used whole, and set the scale. If all have one, the epoch keeps its size."""
    shared = sum(dataset.share or 0 for dataset in datasets)
    whole = [len(rows) for dataset, rows in zip(datasets, rows_by_source, strict=True) if not dataset.share]
    total = sum(whole) / (1 - shared) if whole else sum(map(len, rows_by_source)) / shared
    parts = []
    for number, (dataset, rows) in enumerate(zip(datasets, rows_by_source, strict=True)):
        if dataset.share:
            if not len(rows):
                raise InputError("NoTrainableTokens", f"datasets[{number}] has a share, and no row left to train on.")
            wanted = max(1, round(total * dataset.share))
            log.info("datasets[%d] has %d training rows, and its share is %d an epoch", number, len(rows), wanted)
            # Every row once before any comes twice. No seed enters, so runs share the result.
            rows = numpy.sort(numpy.resize(numpy.random.RandomState(0).permutation(rows), wanted))
        parts.append(rows)
    return numpy.concatenate(parts)
