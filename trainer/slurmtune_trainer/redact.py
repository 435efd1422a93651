"""Quoting errors and addresses without their secrets. Standard library only."""

import os
import re

_SECRET_NAME = re.compile("TOKEN|KEY|PASSWORD|SECRET")


def describe(error: BaseException | str) -> str:
    text = str(error)
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= 6:
            text = text.replace(value.strip(), "***")
    text = re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\"]+=[^\s'\"]*", "", text)
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__


def public_name(source: str) -> str:
    """A URL's user, password and query often grant access to it."""
    if source.startswith("/") or "://" not in source:
        return source
    scheme, _, rest = source.partition("://")
    address = rest.partition("?")[0].partition("#")[0]
    host, slash, path = address.partition("/")
    if ":" in host and "@" not in host and not host.rpartition(":")[2].rstrip("]").isdigit():
        return f"{scheme}://..."  # a password with an unescaped / ? or #
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
