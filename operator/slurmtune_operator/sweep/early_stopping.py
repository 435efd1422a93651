"""The median stopping rule, from Golovin and others, "Google Vizier" (2017), on the held-out loss.

Runs are compared at equal shares of their steps, since their batch sizes may differ.
"""

from collections.abc import Iterable
from statistics import fmean, median

from slurmtune_api.results import Curve, Progress

_EARLIEST, _LATEST = 0.3, 0.8  # before, a warm-up says little; after, little is saved
_FEWEST_OTHERS, _CLEARLY, _SAME_SHARE = 2, 1.01, 0.02


def why_behind(own: Progress, others: Iterable[Curve]) -> str | None:
    if own.step > _LATEST * own.total_steps or not (curve := own.holdout_by_share()):
        return None
    best, curves = min(loss for _, loss in curve), list(filter(None, others))
    for share in (share for share, _ in reversed(curve) if share >= _EARLIEST - _SAME_SHARE):
        as_far = [other for other in curves if other[0][0] - _SAME_SHARE <= share <= other[-1][0] + _SAME_SHARE]
        if len(as_far) >= _FEWEST_OTHERS:
            usual = median(fmean(loss for at, loss in other if at - _SAME_SHARE <= share) for other in as_far)
            words = f"Its best held-out loss was {best:.4g}. By {share:.0%} of the steps, the median was {usual:.4g}."
            return words if best > _CLEARLY * usual else None
    return None
