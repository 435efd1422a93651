"""What Slurm says of a site's partitions and GPUs, and of where the caller may run."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product

from slurmtune_api.placement import Scheduling
from slurmtune_api.units import size_bytes
from slurmtune_operator.run.jobs import DEFAULT_CPUS, DEFAULT_MEMORY, PREPARE_CPUS, PREPARE_MEMORY
from slurmtune_operator.slurm.columns import duration_seconds, gpu_count
from slurmtune_operator.slurm.commands import CommandClient, caller
from slurmtune_operator.slurm.errors import RefusedError
from slurmtune_operator.slurm.programs import call, outage, sacctmgr
from slurmtune_operator.slurm.protocol import JobRequest, NotYetError, RejectedError

GPU_SHARE = DEFAULT_CPUS, size_bytes(DEFAULT_MEMORY) // 2**20
PREPARE_SHARE = PREPARE_CPUS, size_bytes(PREPARE_MEMORY) // 2**20
_MOST_TRIALS = 40  # each is a request to the controller
_DEBUG_SECONDS = 3600


@dataclass(frozen=True)
class Node:
    gpus: int
    gpu_type: str | None
    cpus: int
    memory_mib: int

    def share(self, cpus: int, memory_mib: int, jobs: int) -> tuple[int, int]:
        """No more CPUs and memory than each of that many jobs can have."""
        return min(cpus, max(self.cpus // jobs, 1)), min(memory_mib, max(self.memory_mib // jobs, 1))

    def __str__(self) -> str:
        return f"{self.gpus} {self.gpu_type or 'GPUs'}" if self.gpus else "no GPUs"


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    is_up: bool
    time_limit: str
    nodes: Counter[Node]

    @property
    def node(self) -> Node:
        """Its usual one, with GPUs if any has some."""
        return max(self.nodes, key=lambda node: (bool(node.gpus), self.nodes[node]))

    @property
    def rank(self) -> tuple[bool, bool, bool, int]:
        is_for_debugging = (duration_seconds(self.time_limit) or _DEBUG_SECONDS) < _DEBUG_SECONDS
        gpus = sum(node.gpus * count for node, count in self.nodes.items())
        return not self.is_up, is_for_debugging, not self.is_default, -gpus


@dataclass(frozen=True)
class Place:
    """None stands for the user's default."""

    partition: Partition
    account: str | None = None
    qos: str | None = None


@dataclass(frozen=True)
class Survey:
    partitions: list[Partition]
    accounts: dict[str, list[str]]
    """The QoS of each. Empty with no accounting."""
    with_gpus: Place | None
    without_gpus: Place | None
    refusal: str | None
    """Slurm's first, for when it takes no job."""


def gpu_share(node: Node) -> tuple[int, int]:
    return node.share(*GPU_SHARE, max(node.gpus, 1))


def prepare_share(node: Node) -> tuple[int, int]:
    return node.share(*PREPARE_SHARE, 1)


async def survey() -> Survey:
    """Tries jobs with --test-only, since a site's rules may be in a plugin that no command shows."""
    partitions, associations = sorted(await _partitions(), key=lambda one: one.rank), await _associations()
    accounts, allows = _qos_by_account(associations), await _gpu_limits(associations)
    client, refusals = CommandClient(), []

    async def first_taken(places: Iterable[Place], gpus: int) -> Place | None:
        for place in islice((place for place in places if allows(place, gpus)), _MOST_TRIALS):
            try:
                await client.check(_trial(place, gpus))
                return place
            except (NotYetError, RejectedError) as refusal:
                if "Submit" in str(refusal).partition(": ")[2]:  # only the user's queue is full
                    return place
                refusals.append(str(refusal).removesuffix(" The run will try again."))
        return None

    identities: list[tuple[str | None, str | None]] = [(None, None), *((account, None) for account in accounts)]
    identities += [(account, qos) for account, names in accounts.items() for qos in names]
    with_gpus = [partition for partition in partitions if partition.node.gpus]
    main = await first_taken((Place(one, *identity) for identity, one in product(identities, with_gpus)), 1)
    # Nodes with no GPUs first, so that prepare takes no CPUs from jobs that need one.
    spare = sorted(partitions, key=lambda one: (one.rank[:2], bool(one.node.gpus), not main or one != main.partition))
    if main:  # a profile has one account
        others = [main.qos, *(qos for account, qos in identities if main.account in (None, account))]
        identities = [(main.account, qos) for qos in dict.fromkeys(others) if qos or not main.qos]
    small = await first_taken((Place(one, *identity) for identity, one in product(identities, spare)), 0)
    if with_gpus and not main:
        main = Place(with_gpus[0]) if not small else replace(small, partition=with_gpus[0])
        return Survey(partitions, accounts, main, small or main, next(iter(refusals), "No QoS of yours allows a GPU."))
    return Survey(partitions, accounts, main, small, None if main or small else next(iter(refusals), None))


def _trial(place: Place, gpus: int) -> JobRequest:
    cpus, memory_mib = (gpu_share if gpus else prepare_share)(place.partition.node)
    return JobRequest(
        name="slurmtune-init",
        script="#!/bin/sh\n",
        environment={},
        log_pattern="/dev/null",
        account=place.account,
        gpus=gpus,
        nodes=1,
        tasks=1,
        cpus_per_task=cpus,
        memory_per_cpu_mib=max(memory_mib // cpus, 1),
        time_limit_minutes=None,
        warning_seconds=None,
        scheduling=Scheduling(partitions=[place.partition.name], qos=place.qos),
    )


async def _partitions() -> list[Partition]:
    try:
        printed = await call("sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%D|%c|%m|%G")
    except RefusedError as refusal:
        raise outage(str(refusal)) from refusal
    return partitions_in(printed)


def partitions_in(printed: str) -> list[Partition]:
    nodes: dict[tuple[str, ...], Counter[Node]] = defaultdict(Counter)
    for *partition, count, cpus, memory, gres in re.findall(
        r"(?m)^([^\s|,]+)\|(\w+)\|([^|]*)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(.*)$", printed
    ):
        gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", gres.strip())
        types = {kind for kind, _ in gpus}
        gpu_type = types.pop() if len(types) == 1 else None
        node = Node(sum(int(number) for _, number in gpus), gpu_type or None, int(cpus), int(memory))
        if int(count):
            nodes[tuple(partition)][node] += int(count)
    return [
        Partition(name.removesuffix("*"), name.endswith("*"), state == "up", limit, found)
        for (name, state, limit), found in nodes.items()
    ]


async def _associations() -> list[dict[str, str]]:
    query = [f"user={caller()}"]
    if cluster := await CommandClient().cluster_name():  # one database may serve several
        query.append(f"cluster={cluster}")
    return await sacctmgr(("Account", "QOS", "DefaultQOS"), "association", *query)


def _qos_by_account(associations: list[dict[str, str]]) -> dict[str, list[str]]:
    accounts: dict[str, list[str]] = {}
    for row in associations:
        names = [*accounts.get(row["Account"], []), *filter(None, row["QOS"].split(","))]
        accounts[row["Account"]] = list(dict.fromkeys(names))
    return accounts


async def _gpu_limits(associations: list[dict[str, str]]) -> Callable[[Place, int], bool]:
    """Whether the QoS of a place allow that many GPUs. Unless they have DenyOnLimit, Slurm takes a job that they do
    not allow, and never starts it."""
    limits = {row["Name"]: row for row in await sacctmgr(("Name", "MinTRES", "MaxTRES", "MaxTRESPU"), "qos")}
    users = await sacctmgr(("User", "DefaultAccount"), "user", f"name={caller()}")
    of_partition = {}
    with suppress(RefusedError):
        shown = await call("scontrol", "--oneliner", "show", "partition")
        of_partition = dict(re.findall(r"(?m)^PartitionName=(\S+).*? QoS=(\S+)", shown))

    def allows(place: Place, gpus: int) -> bool:
        account = place.account or next((user["DefaultAccount"] for user in users), None)
        own = (row["DefaultQOS"] or row["QOS"] for row in associations if row["Account"] == account)
        default = next((name for name in own if name in limits), "normal")
        rows = [
            limits[name] for name in (of_partition.get(place.partition.name), place.qos or default) if name in limits
        ]
        caps = [gpu_count(row[field]) for row in rows for field in ("MaxTRES", "MaxTRESPU")]
        return 0 not in caps if gpus else not any(gpu_count(row["MinTRES"]) for row in rows)

    return allows
