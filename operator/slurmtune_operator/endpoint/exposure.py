"""Probes an endpoint's job, and points its Service at the job's address."""

from slurmtune_api.endpoint import EndpointStatus, FineTuneEndpoint
from slurmtune_api.report import read_report
from slurmtune_api.status import JobRecord, Note, WorkloadStatus
from slurmtune_operator.ports import Address, Clusters, Key, Network
from slurmtune_operator.run.decide import Observation
from slurmtune_operator.run.observe import live_job
from slurmtune_operator.slurm.protocol import NotedError, OutageError, SlurmJob


class Exposure:
    def __init__(self, network: Network, clusters: Clusters) -> None:
        self._network, self._clusters = network, clusters
        self._verified: dict[Key, tuple[str, Address]] = {}

    def forget(self, key: Key) -> None:
        self._verified.pop(key, None)

    async def sync(self, endpoint: FineTuneEndpoint, seen: Observation) -> Address | Note | None:
        """Where the job answers now, or why it is out of reach. None until it says that it is ready."""
        key, job, found = Key.of(endpoint), live_job(endpoint.status), None
        if key in self._verified and not (job and job.name == self._verified[key][0] and _may_serve(seen)):
            self.forget(key)
        try:
            if job and _may_serve(seen):
                found = await self._probe(key, job, seen)
            # Neither one failed probe nor an outage of Slurm takes a job out of its Service.
            if not (endpoint.metadata.deletion_timestamp or isinstance(seen, OutageError)):
                await self._network.route(endpoint, self._verified[key][1] if key in self._verified else None)
        except NotedError as error:
            return error.note
        except OSError as error:  # the job still has to be followed, and stopped when asked
            return Note(reason="ServiceRefused", message=f"The Service cannot be kept up to date. {error}")
        return found

    def with_url(self, status: WorkloadStatus) -> WorkloadStatus:
        if self._network.has_services or not isinstance(status, EndpointStatus):
            return status
        return status.model_copy(update={"url": status.address and f"http://{status.address}/v1"})

    async def _probe(self, key: Key, job: JobRecord, seen: Observation) -> Address | Note | None:
        assert job.open
        if key in self._verified:
            host, port = self._verified[key][1]
        elif isinstance(seen, SlurmJob) and (report := read_report(seen.comment)) and report.port:
            # A tenant can forge a report, so the host comes only from Slurm.
            host, port = await self._clusters.client(job.open.connection).node_address(seen.nodes), report.port
        else:
            return None
        if address := await self._network.find(host, port, job.name):
            self._verified[key] = job.name, address
            return address
        message = f"Job {job.id} does not answer the operator at {host}, port {port}. Kubernetes needs a route there."
        if not job.open.connection.slurm:
            message = f"Job {job.id} does not answer at {host}, port {port}. A firewall may close the nodes' ports."
        return Note(reason="NoAnswer", message=message)


def _may_serve(seen: Observation) -> bool:
    return isinstance(seen, OutageError) or bool(seen and seen.state == "RUNNING")
