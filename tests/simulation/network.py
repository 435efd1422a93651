"""A network that drops probes, and the one Service on it."""

from simulation.world import Turn
from slurmtune_operator.ports import Address


class ModelNetwork:
    has_services = True

    def __init__(self, world, slurm):
        self._world, self._slurm = world, slurm
        self.leads_to = None

    def listening(self):
        jobs = (job for job in self._slurm.jobs.values() if job.state == "RUNNING" and job.trainer.report.port)
        return {job.request.name: Address("10.0.0.1", job.trainer.report.port) for job in jobs}

    async def find(self, host, port, job):
        await Turn()
        address = self.listening().get(job)
        return address if address and address.port == port and not self._world.mishap(0.1) else None

    async def route(self, endpoint, address):
        await Turn()
        if self._world.mishap(0.02):
            raise ConnectionError("the request was lost")
        self.leads_to = address
