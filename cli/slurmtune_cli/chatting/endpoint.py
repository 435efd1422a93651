"""Asks an endpoint. Its job is seldom in reach of a laptop, so the request goes out from where the files are."""

import json
import os
from collections.abc import Callable

from slurmtune_api.base import Json
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.job_spec import KEY_VARIABLE
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import LocalFiles
from slurmtune_trainer.core.errors import InputError, first_line

# The key is the first line of the input, since other users can read a command line.
_POST = """IFS= read -r key
exec curl -q --silent --show-error --no-buffer --noproxy '*' --connect-timeout 20 --header @/dev/fd/3 \
--data-binary @- --url "$1" 3<<END
Authorization: Bearer $key
Content-Type: application/json
END"""


class EndpointModel:
    def __init__(self, cluster: Cluster, endpoint: FineTuneEndpoint, model: str | None) -> None:
        self._cluster, self._endpoint = cluster, endpoint
        _check_serves(endpoint)
        models, site = endpoint.status.models, cluster.site(endpoint.spec.profile)
        self.name = model or models[0]
        if self.name not in models:
            raise InputError("ModelNotFound", f"{endpoint.metadata.name} serves {', '.join(models)}. Check --model")
        self.files = cluster.files(site) if cluster.reaches_files(site) else None
        self._key = _key_of(cluster, endpoint)

    def __call__(self, request: Json, on_chunk: Callable[[Json], None]) -> None:
        _check_serves(endpoint := self._cluster.again(self._endpoint))  # another job may have taken over
        base = f"http://{endpoint.status.address}/v1" if self.files else str(endpoint.status.url)
        url = f"{base}/{'completions' if 'prompt' in request else 'chat/completions'}"
        other, has_ended = b"", False
        with (self.files or LocalFiles()).open(_POST, url, writes=True) as (body, lines):
            body.write(f"{self._key}\n{json.dumps(request | {'model': self.name, 'stream': True})}".encode())
            body.close()
            for line in lines:
                if line.startswith(b"data: {") and "error" not in (chunk := json.loads(line[6:])):
                    on_chunk(chunk)
                elif line.startswith(b"data: [DONE]"):
                    has_ended = True
                elif line.lstrip().startswith((b"{", b"data: ")):
                    other = line.removeprefix(b"data: ")
        if other:
            raise InputError("RequestRefused", f"{endpoint.metadata.name} refuses it: {_message_in(other)}")
        if not has_ended:
            raise CommandError(f"the answer of {endpoint.metadata.name} broke off. See slurmtune logs")


def _check_serves(endpoint: FineTuneEndpoint) -> None:
    status = endpoint.status
    if status.state != "Serving" or not (status.address and status.models):
        raise CommandError(f"{endpoint.metadata.name} is {status.state or 'Pending'}. {status.message or ''}".strip())


def _key_of(cluster: Cluster, endpoint: FineTuneEndpoint) -> str:
    secret = endpoint.spec.api_key_secret_ref
    try:
        key = (os.getenv(KEY_VARIABLE) or cluster.secret(secret.name, secret.key)).strip()
    except CommandError as error:
        raise CommandError(f"{error}. Set {KEY_VARIABLE} to the endpoint's key") from error
    if not (key.isascii() and key.isprintable()):
        raise InputError("InvalidApiKey", "the endpoint's key has characters that no header takes")
    return key


def _message_in(body: bytes) -> str:
    try:
        return first_line(str(json.loads(body)["error"]["message"]))
    except (ValueError, LookupError, TypeError):
        return first_line(body.decode(errors="replace"))
