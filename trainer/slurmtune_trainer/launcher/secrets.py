"""Keeps the values of a run's Secrets out of its log and its reports."""

import os
from collections.abc import Sequence

from slurmtune_trainer.launcher.channel import Message

_SHORTEST = 6  # hiding a value such as "1" would only garble the log


def secrets_of(order: Message) -> list[str]:
    """Line by line, as output is read, and the longest first, as one may hold another."""
    lines = {line for name in order["secretVariables"] for line in os.getenv(name, "").splitlines()}
    return sorted((line for line in lines if len(line) >= _SHORTEST), key=len, reverse=True)


def redacted(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
