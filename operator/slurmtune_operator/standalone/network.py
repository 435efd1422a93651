"""Probes an endpoint's job. There is no Service to point at it."""

import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from slurmtune_api.base import digest
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.report import JOB_HEADER
from slurmtune_operator.ports import Address

_ANSWER_SECONDS = 2  # a command waits for it


class DirectNetwork:
    has_services = False

    async def find(self, host: str, port: int, job: str) -> Address | None:
        with suppress(OSError, UnicodeError):
            for *_, place in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                address = Address(str(place[0]), port)
                with suppress(OSError, HTTPException), closing(HTTPConnection(*address, _ANSWER_SECONDS)) as probe:
                    probe.request("GET", "/health")
                    return address if probe.getresponse().getheader(JOB_HEADER) == digest(job) else None
        return None

    async def route(self, endpoint: FineTuneEndpoint, address: Address | None) -> None:
        return
