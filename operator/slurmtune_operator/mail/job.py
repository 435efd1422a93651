"""The job whose end sends a result mail. Its name and its exit code say the result, and it does nothing else."""

from slurmtune_api.kinds import Workload
from slurmtune_api.placement import Scheduling
from slurmtune_api.status import ResultMail
from slurmtune_operator.run.jobs import placement_of
from slurmtune_operator.run.names import mail_job_name
from slurmtune_operator.run.site import Site, with_allowed_qos
from slurmtune_operator.slurm.protocol import JobRequest

_MEMORY_MIB = 128


def requests_for(run: Workload, site: Site, mail: ResultMail) -> list[JobRequest]:
    """To try in turn: the run may have failed because Slurm refuses its own scheduling, or the profile's.

    None asks for mail. Slurm also mails when a held job is cancelled, and that is what becomes of an orphan.
    """
    specs = (run.spec, run.spec.model_copy(update={"scheduling": Scheduling()}))
    wishes = [*(placement_of(spec, site.profile, "prepare")[1] for spec in specs), Scheduling()]
    allowed = [with_allowed_qos(site.tenant.limits, wish.model_copy(update={"mail": None})) for wish in wishes]
    return [
        JobRequest(
            name=mail_job_name(run, mail),
            script=f"#!/bin/sh\nexit {0 if mail.result.startswith('Succeeded') else 1}\n",
            environment={"PATH": "/usr/bin:/bin"},
            log_pattern="/dev/null",
            account=site.tenant.account,
            gpus=0,
            nodes=1,
            tasks=1,
            cpus_per_task=1,
            memory_per_cpu_mib=_MEMORY_MIB,
            time_limit_minutes=1,
            warning_seconds=None,
            scheduling=scheduling,
        )
        for place, scheduling in enumerate(allowed)
        if scheduling not in allowed[:place]
    ]
