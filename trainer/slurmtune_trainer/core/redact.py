"""Removes secrets from logs, error messages and URLs. Standard library only."""

import os
import re
from collections.abc import Sequence
from typing import Any

_SECRET_NAME = re.compile("TOKEN|KEY|PASSWORD|SECRET")
_SHORTEST_SECRET = 6  # hiding a value such as "1" would only garble the log


def describe(error: BaseException | str) -> str:
    text = str(error)
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+=[^\s'\"]*", "", text)
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__


def public_name(source: str) -> str:
    """The URL without its user, password and query, which often grant access to it."""
    if source.startswith("/") or "://" not in source:
        return source
    scheme, _, rest = source.partition("://")
    address = rest.partition("?")[0].partition("#")[0]
    host, slash, path = address.partition("/")
    if ":" in host and "@" not in host and not host.rpartition(":")[2].rstrip("]").isdigit():
        return f"{scheme}://..."  # a password with an unescaped / ? or #
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def secrets_of(spec: dict[str, Any]) -> list[str]:
    """The run's Secret values: split into lines, as output is, and longest first, as one may contain another."""
    lines = {line for name in spec["secretVariables"] for line in os.getenv(name, "").splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len, reverse=True)


def redacted(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
