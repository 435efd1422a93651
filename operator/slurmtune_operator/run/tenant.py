"""What a tenant's limits mean for one run. Those on all its runs together are in `admission`."""

from slurmtune_api.endpoint import EndpointSpec
from slurmtune_api.kinds import Workload
from slurmtune_api.placement import Scheduling
from slurmtune_api.run import RunSpec
from slurmtune_api.tenancy import Limits, Tenant
from slurmtune_operator.slurm.protocol import RejectedError


def check_limits(spec: RunSpec | EndpointSpec, limits: Limits) -> None:
    if limits.max_gpus is not None and spec.resources.gpus > limits.max_gpus:
        message = f"The namespace may use {limits.max_gpus} GPUs. Lower resources.gpus, or ask the profile's admin."
        raise RejectedError("OverTenantLimit", message)
    if limits.qos and spec.scheduling.qos not in (None, *limits.qos):
        message = f"The namespace may use the QoS {', '.join(limits.qos)}. Change scheduling.qos."
        raise RejectedError("OverTenantLimit", message)


def with_capped_budget(run: Workload, tenant: Tenant | None) -> Workload:
    """A copy whose `budget.limit` takes in the tenant's maxRunGpuHours."""
    budget = run.spec.budget.model_copy()
    budget.cap(tenant.limits.max_run_gpu_hours if tenant else None)
    return run.model_copy(update={"spec": run.spec.model_copy(update={"budget": budget})})


def within(limits: Limits, scheduling: Scheduling) -> Scheduling:
    """Also where no QoS is named, since the Slurm user's default could be any."""
    if limits.qos and scheduling.qos not in limits.qos:
        return scheduling.model_copy(update={"qos": limits.qos[0]})
    return scheduling
