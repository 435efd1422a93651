"""What every SlurmClient must do, against the real Slurm: each API version, its commands, and pyslurm."""

import asyncio
import base64
import os
import ssl
import time
from contextlib import aclosing, suppress
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import AsyncMock
from uuid import uuid4

import jwt
import pytest

from localcluster.machine import JOB_USER
from slurmtune_api.placement import Scheduling
from slurmtune_api.profile import Connection
from slurmtune_operator.clusters import SlurmClusters
from slurmtune_operator.ports import Secret
from slurmtune_operator.slurm import rest
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.native import PyslurmClient
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, JobRequest, OutageError, RejectedError
from support.objects import KEY_REF

SERVED = {"24.11": [40, 41, 42], "26.05": [42, 43, 44, 45]}[os.getenv("SLURM_RELEASE", "24.11")]
HAS_PYSLURM = os.getenv("SLURMTUNE_PYSLURM_PYTHON") or find_spec("pyslurm")
BACKENDS = [
    *SERVED,
    "commands",
    "commands without accounting",
    pytest.param("pyslurm", marks=pytest.mark.skipif(not HAS_PYSLURM, reason="pyslurm is not installed")),
]
SCRIPT = f"""#!/bin/sh
# {"a long script " * 999}
trap 'exit 75' USR2
echo "$WORDS ${{SLURM_JWT:-and no token}}"
scontrol update JobId=$SLURM_JOB_ID Comment=ready
while sleep 0.2; do :; done
"""


def token_by(key):
    token = jwt.encode({"sun": JOB_USER, "iat": int(time.time()), "exp": int(time.time()) + 900}, key, "HS256")

    async def get():
        return token

    return get


@pytest.fixture(params=BACKENDS)
def backend(request):
    return str(request.param)


@pytest.fixture
def site(request, backend):
    return request.getfixturevalue("cluster_without_accounting" if "without" in backend else "cluster")


@pytest.fixture
def with_client(backend, site, monkeypatch):
    def run(work, key=None):
        async def main():
            if backend.startswith("commands"):
                monkeypatch.setenv("PATH", str(site.slurm.commands_as(JOB_USER)), prepend=":")
                return await work(CommandClient())
            token = token_by(key or site.slurm.jwt_key.read_bytes())
            if backend == "pyslurm":
                monkeypatch.setenv("SLURM_CONF", str(site.slurm.conf))
                try:
                    return await work(client := PyslurmClient(JOB_USER, token))
                finally:
                    await client.close()
            monkeypatch.setattr(rest, "_API_VERSIONS", ["v0.0.99", f"v0.0.{backend}"])
            async with rest.new_session() as session:
                return await work(rest.RestClient(session, site.slurm.url, JOB_USER, token))

        asyncio.run(main())

    yield run
    site.slurm.cancel_jobs()


@pytest.fixture
def job(site):
    environment = {"PATH": f"{site.slurm.bin}:/usr/bin:/bin", "WORDS": "it's $(text), a=b"}
    scheduling = Scheduling(partitions=["main", "short"], qos="low", constraint="odd|even", mail={"user": "a@b"})
    shape = {"gpus": 2, "nodes": 2, "tasks": 2, "cpus_per_task": 2, "memory_per_cpu_mib": 100}
    times = {"time_limit_minutes": 20, "warning_seconds": 60}
    log = f"{site.storage}/contract/%j.log"
    return JobRequest("contract", SCRIPT, environment, log, "tuning", scheduling=scheduling, **shape | times)


async def until(ask, holds):
    async with asyncio.timeout(90):
        while not holds(found := await ask()):
            await asyncio.sleep(0.3)
    return found


def test_only_a_job_that_is_released_with_mail_sends_one(with_client, job, site):
    quiet = replace(job, name=uuid4().hex, scheduling=Scheduling(partitions=["paused"]))
    log = site.slurm.folder / "mail.log"

    async def subjects():
        return [line for line in (log.read_text() if log.exists() else "").splitlines() if quiet.name in line]

    async def work(client):
        orphan, number = await client.submit_held(quiet), await client.submit_held(quiet)
        await client.cancel(orphan)
        for _ in range(2):
            await client.release_with_mail(number, "a@b")
            await client.cancel(number)
        assert (await client.job(orphan)).comment == AWAITING_RELEASE
        assert not (await client.job(number)).comment
        (subject,) = await until(subjects, bool)
        assert f"Job_id={number} " in subject and subject.endswith(" a@b")

    with_client(work)


def test_a_job_is_held_released_shortened_stopped_and_accounted(with_client, job, site):
    async def work(client):
        assert (await client.versions()).slurm.startswith(site.release)
        number = await client.submit_held(job)
        held = await client.job(number)
        assert (held.awaits_release, held.name, held.user, held.time_limit_minutes) == (True, "contract", JOB_USER, 20)
        assert (await client.states())[number] == "PENDING"
        shown = site.slurm.command("scontrol", "show", "job", number).split()
        assert {"Requeue=0", "MinMemoryCPU=100M", "MailUser=a@b", "CPUs/Task=2"} <= set(shown)
        assert {"QOS=low", "Account=tuning"} <= set(shown) or not site.slurm.accounting

        await client.release(number, 15)
        assert not (await client.job(number)).comment.startswith("held")
        running = await until(lambda: client.job(number), lambda found: found.comment == "ready")
        assert (running.state, running.nodes, running.end_time) == ("RUNNING", "node[1-2]", None)
        assert running.gpus in (2, None)
        assert "JOB_GRES=gpu:2" in site.slurm.command("scontrol", "--details", "show", "job", number)
        await client.shorten(number, 10)
        await client.shorten(number, 12)  # a raise is refused, which is no error
        assert (await client.job(number)).time_limit_minutes == 10

        await client.ask_to_stop(number)
        ended = await until(lambda: client.job(number), lambda found: not found.alive)
        assert (ended.state, ended.exit_code, bool(ended.signal), ended.restarts) == ("FAILED", 75, False, 0)
        assert ended.run_seconds == (ended.end_time - ended.start_time).total_seconds()
        if site.slurm.accounting:
            (past,) = await until(lambda: client.past_jobs(number), bool)
            assert (past.from_accounting, past.state, past.exit_code, past.user) == (True, "FAILED", 75, JOB_USER)
            assert (past.run_seconds, past.submit_time) == (ended.run_seconds, ended.submit_time)
        else:
            assert await client.past_jobs(number) == []
        assert (site.storage / f"contract/{number}.log").read_text() == "it's $(text), a=b and no token\n"
        await client.cancel(number)

    with_client(work)


def test_refusals_unknown_jobs_and_a_wrong_key(with_client, job, site, backend):
    async def work(client):
        with pytest.raises(RejectedError, match=r"scheduling\.partitions"):
            await client.submit_held(replace(job, scheduling=Scheduling(partitions=["unknown"])))
        if site.slurm.accounting:
            with pytest.raises(RejectedError, match="user and account"):
                await client.submit_held(replace(job, account="guests"))
        assert (await client.job(10**6), await client.past_jobs(10**6)) == (None, [])
        number = await client.submit_held(replace(job, gpus=0, time_limit_minutes=None))
        await client.cancel(number)
        assert (await client.job(number)).state == "CANCELLED"

    async def locked_out(client):
        with pytest.raises(OutageError, match="rejects the token"):
            await client.versions()

    with_client(work)
    if not backend.startswith("commands"):  # they need no token
        with_client(locked_out, b"x" * 32)


async def versions_by_profile(key, **slurm):
    kubernetes = SimpleNamespace(secret=AsyncMock(return_value=Secret(key, "uid")))
    async with aclosing(SlurmClusters(kubernetes, None, None, lambda client: client)) as clusters:
        return await clusters.client(Connection(slurm=slurm | {"jwtKeySecretRef": KEY_REF}, user=JOB_USER)).versions()


def test_pyslurm_that_is_missing_is_an_outage(monkeypatch):
    monkeypatch.setenv("SLURMTUNE_PYSLURM_PYTHON", "/bin/false")
    with pytest.raises(OutageError, match=r"pyslurm or slurm\.conf is missing"):
        asyncio.run(versions_by_profile(b"x" * 32, backend="pyslurm"))


def test_https_is_trusted_only_through_its_ca_bundle(cluster):
    context, pem = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cluster.kubernetes.certificate.read_text()
    context.load_cert_chain(cluster.kubernetes.certificate, cluster.kubernetes.key)

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", cluster.ports["slurmrestd"])
        await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

    async def versions(bundle):
        async with await asyncio.start_server(forward, "127.0.0.1", ssl=context) as front:
            url = f"https://127.0.0.1:{front.sockets[0].getsockname()[1]}"
            return await versions_by_profile(cluster.slurm.jwt_key.read_bytes(), url=url, caBundle=bundle)

    for bundle in (pem, base64.b64encode(pem.encode()).decode()):
        assert asyncio.run(versions(bundle)).api == f"v0.0.{SERVED[-1]}"
    for bundle in (None, "no certificate"):
        with pytest.raises(OutageError, match="caBundle"):
            asyncio.run(versions(bundle))
