"""Messages from ranks to the launcher: marked JSON lines on stdout, which srun gathers from every node in order."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from slurmtune_api.comment import packed, unpacked

Message = dict[str, Any]
_MARK = "@slurmtune "
# srun splits longer lines, and the pieces of two ranks could mix.
_PAYLOAD_BYTES = 1000 - len(_MARK)


def send(message: Message) -> None:
    """Sends a report one field a line, to fit the limit. `next` marks the report as complete, so it goes last."""
    fields = sorted(message.get("report", {}).items(), key=lambda field: field[0] == "next")
    for part in [message | {"report": dict([field])} for field in fields] or [message]:
        os.write(1, f"{_MARK}{truncated_json(part, _PAYLOAD_BYTES, partial(packed, limit=_PAYLOAD_BYTES))}\n".encode())


def receive(line: str) -> tuple[str, Message | None]:
    """Split a line of output into text for the log and the message in it, if any."""
    text, mark, payload = line.partition(_MARK)
    try:
        message = json.loads(unpacked(payload.strip())) if mark else None
    except ValueError:
        message = None
    return (text, message) if isinstance(message, dict) else (line, None)


def truncated_json(value: Message, limit: int, pack: Callable[[str], str] = str) -> str:
    """JSON of at most `limit` bytes. The longest text loses its middle, since cause and remedy are at its ends."""
    value = json.loads(json.dumps(value))
    while len(encoded := pack(json.dumps(value, separators=(",", ":")))) > limit:
        holder, key = max(_texts(value), key=lambda place: len(json.dumps(place[0][place[1]])))
        keep = len(holder[key]) * 9 // 20 - 2
        if keep <= 0:
            raise ValueError(f"a report of {len(encoded)} bytes has no text left to cut")
        holder[key] = f"{holder[key][:keep]}...{holder[key][-keep:]}"
    return encoded


def _texts(value: Message) -> list[tuple[Message, str]]:
    nested = [place for child in value.values() if isinstance(child, dict) for place in _texts(child)]
    return [(value, key) for key, child in value.items() if isinstance(child, str)] + nested
