"""JWTs for Slurm, from a Secret that may be rotated at any time."""

import hmac
import time

import jwt

from slurmtune_api.profile import Connection
from slurmtune_operator.ports import Kubernetes, Secret
from slurmtune_operator.slurm.protocol import NotYetError, OutageError

_TOKEN_SECONDS = 300
_SAME_TOKEN_SECONDS = 60  # each new one restarts pyslurm
_REREAD_SECONDS = 5


class Credentials:
    def __init__(self, kubernetes: Kubernetes, connection: Connection) -> None:
        assert connection.slurm
        self._kubernetes, self._connection, self._slurm = kubernetes, connection, connection.slurm
        self._value, self._read_at = Secret(b"", ""), -float("inf")

    async def token(self) -> str:
        secret = (await self._secret()).value
        if self._slurm.token_secret_ref:
            return "".join(secret.decode(errors="replace").split()).removeprefix("SLURM_JWT=")
        now = int(time.time()) // _SAME_TOKEN_SECONDS * _SAME_TOKEN_SECONDS
        return jwt.encode({"sun": self._connection.user, "iat": now, "exp": now + _TOKEN_SECONDS}, secret, "HS256")

    async def seal(self, namespace: str) -> str:
        """An HMAC that proves this connection was given to that namespace by someone who can read its Secret."""
        claim = f"{namespace} {self._connection.model_dump_json(exclude_defaults=True)}"
        # Keyed by the Secret's uid, which is as hidden as its value and outlasts a rotation.
        return hmac.new((await self._secret()).uid.encode(), claim.encode(), "sha256").hexdigest()[:32]

    async def _secret(self) -> Secret:
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            reference = self._slurm.jwt_key_secret_ref or self._slurm.token_secret_ref
            assert reference
            try:
                self._value = await self._kubernetes.secret(reference.namespace, reference.name, reference.key)
            except NotYetError as missing:
                raise OutageError(missing.note.reason, missing.note.message) from missing
            self._read_at = time.monotonic()
        return self._value
