"""The slurmrestd client."""

import base64
import json
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import quote

import httpx2

from slurmtune_api.base import Json
from slurmtune_operator.slurm import wire
from slurmtune_operator.slurm.errors import AGAINST_POLICY, UNKNOWN_JOB, ErrorMapper, RefusedError
from slurmtune_operator.slurm.protocol import JobRequest, OutageError, RejectedError, SlurmJob, Versions

_API_VERSIONS = [f"v0.0.{minor}" for minor in range(45, 39, -1)]
_LONGEST_ASKED_PAUSE_SECONDS = 300


class _NoSuchRouteError(Exception):
    pass


def new_session(ca_bundle: str | None = None) -> httpx2.AsyncClient:
    """Not aiohttp, whose parser gives up when slurmrestd 26.05 follows an error's reply with a second one."""
    # slurmrestd serves few connections at a time, so none is left idle. No proxy gets to see a token.
    limits = httpx2.Limits(max_connections=32, keepalive_expiry=1)
    timeout = httpx2.Timeout(30, connect=5)
    return httpx2.AsyncClient(timeout=timeout, limits=limits, trust_env=False, verify=_ssl_context(ca_bundle))


def _ssl_context(ca_bundle: str | None) -> ssl.SSLContext:
    if not ca_bundle:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(ValueError, ssl.SSLError):  # it then trusts nothing, which the first request reports
        pem = ca_bundle if "-----" in ca_bundle else base64.b64decode(ca_bundle).decode()
        context.load_verify_locations(cadata=pem)
    return context


class RestClient:
    def __init__(self, session: httpx2.AsyncClient, url: str, user: str, token: Callable[[], Awaitable[str]]):
        self._session, self._url, self._token = session, url.rstrip("/"), token
        self._errors = ErrorMapper(f"at {self._url}", user)
        self._api: str | None = None

    async def versions(self) -> Versions:
        # Not ping, which answers 200 with a bad token or no controller.
        reply = await self._read("slurm", "jobs/state")
        return Versions(reply["meta"]["slurm"]["release"], await self._negotiate())

    async def states(self) -> dict[int, str]:
        jobs = (await self._read("slurm", "jobs/state"))["jobs"]
        # Arrays and heterogeneous jobs have compound ids, and are never ours.
        return {int(job["job_id"]): wire.state(job["state"]) for job in jobs if str(job["job_id"]).isdigit()}

    async def job(self, job_id: int) -> SlurmJob | None:
        try:
            jobs = (await self._call("GET", "slurm", f"job/{job_id}"))["jobs"]
        except RefusedError as refusal:
            if refusal.number == UNKNOWN_JOB:
                return None
            raise self._errors.outage(str(refusal)) from refusal
        if not jobs:
            raise self._errors.outage(f"an empty answer about job {job_id}")
        job = wire.controller_job(jobs[0], datetime.now(UTC))
        if job.state == "PENDING" and "GRES" in job.reason:
            return replace(job, gpu_limit=(await self._qos_limits(jobs[0]["qos"]))[0])
        return await job.with_canceller(self)

    async def past_jobs(self, job_id: int) -> list[SlurmJob]:
        reply = await self._ask_accounting(f"job/{job_id}")
        jobs = [wire.accounted_job(job, datetime.now(UTC)) for job in reply.get("jobs", [])]
        return [job for job in jobs if not job.alive]

    async def node_address(self, node: str) -> str:
        with suppress(RefusedError):
            for found in (await self._call("GET", "slurm", f"node/{quote(node, safe='')}"))["nodes"]:
                return str(found.get("address") or node)
        return node

    async def submit_held(self, request: JobRequest) -> int:
        try:
            return int((await self._call("POST", "slurm", "job/submit", {"job": wire.held_job(request)}))["job_id"])
        except RefusedError as refusal:
            if refusal.number == AGAINST_POLICY and request.scheduling.qos:
                await self._check_qos(request, request.scheduling.qos)
            raise self._errors.rejection(refusal) from refusal

    async def release(self, job_id: int, time_limit_minutes: int | None) -> None:
        if time_limit_minutes:
            await self.shorten(job_id, time_limit_minutes)
        await self._change("POST", f"job/{job_id}", {"hold": False, "comment": ""})

    async def release_with_mail(self, job_id: int, address: str) -> None:
        mail = {"mail_user": address, "mail_type": ["END", "FAIL"]}
        await self._change("POST", f"job/{job_id}", {"hold": False, "comment": ""} | mail)

    async def shorten(self, job_id: int, time_limit_minutes: int) -> None:
        await self._change("POST", f"job/{job_id}", {"time_limit": wire.number(time_limit_minutes)})

    async def ask_to_stop(self, job_id: int) -> None:
        await self._change("DELETE", f"job/{job_id}?signal=USR2&flags=BATCH_JOB")

    async def cancel(self, job_id: int) -> None:
        await self._change("DELETE", f"job/{job_id}")

    async def _check_qos(self, request: JobRequest, qos: str) -> None:
        gpus, minutes = await self._qos_limits(qos)
        if gpus is not None and request.gpus > gpus:
            raise RejectedError("JobRejected", f"The QoS {qos} allows {gpus} GPUs. Lower resources.gpus.")
        if minutes is not None and (request.time_limit_minutes or 0) > minutes:
            raise RejectedError("JobRejected", f"The QoS {qos} allows {minutes} minutes. Lower resources.timeLimit.")

    async def _qos_limits(self, qos: str) -> tuple[int | None, int | None]:
        records = (await self._ask_accounting(f"qos/{quote(qos, safe='')}")).get("qos")
        return wire.qos_limits(records[0]) if records else (None, None)

    async def _ask_accounting(self, path: str) -> Json:
        """Accounting is optional, and everything that it knows can be done without."""
        with suppress(OutageError, RefusedError):
            return await self._call("GET", "slurmdb", path)
        return {}

    async def _change(self, method: str, path: str, body: Json | None = None) -> None:
        # The job may have started or ended since it was last seen. The next reconcile shows what is left to do.
        with suppress(RefusedError):
            await self._call(method, "slurm", path, body)

    async def _read(self, service: str, path: str) -> Json:
        try:
            return await self._call("GET", service, path)
        except RefusedError as refusal:
            raise self._errors.outage(str(refusal)) from refusal

    async def _call(self, method: str, service: str, path: str, body: Json | None = None) -> Json:
        try:
            reply = await self._request(method, f"{service}/{await self._negotiate()}/{path}", body)
        except _NoSuchRouteError as error:
            self._api = None  # Slurm may have been upgraded
            raise self._errors.outage(f"it has no route for {service}/{path}") from error
        # A refusal comes as HTTP 500 or 422, or even inside a 200, so only its number tells what it is.
        for problem in reply.get("errors") or []:
            text = problem.get("error") or problem.get("description", "")
            raise self._errors.error(problem.get("error_number", -1), text)
        return reply

    async def _negotiate(self) -> str:
        for candidate in _API_VERSIONS if not self._api else []:
            with suppress(_NoSuchRouteError):
                await self._request("GET", f"slurm/{candidate}/ping")
                self._api = candidate
                break
        if not self._api:
            raise self._errors.outage(f"it serves no API from {_API_VERSIONS[-1]} to {_API_VERSIONS[0]}")
        return self._api

    async def _request(self, method: str, path: str, body: Json | None = None) -> Json:
        headers = {"X-SLURM-USER-TOKEN": await self._token()}
        try:
            response = await self._session.request(method, f"{self._url}/{path}", json=body, headers=headers)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeEncodeError) as error:
            untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            cause = "its certificate is not trusted; check slurm.caBundle" if untrusted else type(error).__name__
            raise self._errors.outage(cause) from error
        status, text = response.status_code, response.text
        if status in (401, 511):
            raise self._errors.bad_token()
        if (pause := response.headers.get("Retry-After", "")).isdecimal():
            raise self._errors.outage(f"HTTP {status}", min(int(pause), _LONGEST_ASKED_PAUSE_SECONDS))
        with suppress(ValueError):
            if isinstance(reply := json.loads(text), dict) and (status == 200 or reply.get("errors")):
                return reply
        raise _NoSuchRouteError if status == 404 else self._errors.outage(f"HTTP {status}")
