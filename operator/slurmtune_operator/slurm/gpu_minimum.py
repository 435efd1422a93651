"""Where a QoS demands a GPU. Unless it has DenyOnLimit, Slurm takes a job without one there, and never starts it."""

import re
from contextlib import suppress

from slurmtune_api.base import Model
from slurmtune_api.placement import Scheduling
from slurmtune_operator.slurm.errors import RefusedError
from slurmtune_operator.slurm.programs import call, sacctmgr


class GpuMinimum(Model):
    """The empty name stands for the default."""

    partitions: list[str] = []
    qos: list[str] = []

    def applies_to(self, scheduling: Scheduling) -> bool:
        return (scheduling.qos or "") in self.qos or set(scheduling.partitions or [""]) <= set(self.partitions)


async def read_gpu_minimum(user: str, account: str | None) -> GpuMinimum:
    """One request, at a site that has no such QoS."""
    rows = await sacctmgr(("Name", "MinTRES"), "qos")
    found = GpuMinimum(qos=[row["Name"] for row in rows if re.search(r"gres/gpu=[1-9]", row["MinTRES"])])
    if not found.qos:
        return found
    with suppress(RefusedError):
        for line in (await call("scontrol", "--oneliner", "--all", "show", "partition")).splitlines():
            fields = dict(re.findall(r"(\w+)=(\S*)", line))
            if fields.get("QoS") in found.qos:
                found.partitions += [fields["PartitionName"], *[""] * (fields.get("Default") == "YES")]
    for row in await sacctmgr(("DefaultAccount", "Account", "DefaultQOS", "QOS"), "user", user, "withassoc"):
        default = row["DefaultQOS"] or ("normal" if "," in row["QOS"] else row["QOS"])
        if row["Account"] == (account or row["DefaultAccount"]) and default in found.qos:
            return found.model_copy(update={"qos": [*found.qos, ""]})
    return found
