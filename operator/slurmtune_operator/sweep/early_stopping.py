"""The median stopping rule, from Golovin and others, "Google Vizier" (2017), on the held-out loss or reward.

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
    measure, best_of = ("reward", max) if own.has_rewards else ("loss", min)
    best, curves = best_of(value for _, value in curve), list(filter(None, others))
    for share in (share for share, _ in reversed(curve) if share >= _EARLIEST - _SAME_SHARE):
        as_far = [other for other in curves if other[0][0] - _SAME_SHARE <= share <= other[-1][0] + _SAME_SHARE]
        if len(as_far) >= _FEWEST_OTHERS:
            usual = median(fmean(value for at, value in other if at - _SAME_SHARE <= share) for other in as_far)
            is_behind = _CLEARLY * best < usual if own.has_rewards else best > _CLEARLY * usual
            others_had = f"By {share:.0%} of the steps, the median was {usual:.4g}."
            return f"Its best held-out {measure} was {best:.4g}. {others_had}" if is_behind else None
    return None
