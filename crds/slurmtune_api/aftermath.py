"""The released names of what is now in `evaluation`."""

from slurmtune_api.evaluation import Evaluation, GateRule, HubTarget, Output

__all__ = ["Evaluation", "GateRule", "HubTarget", "Output"]
