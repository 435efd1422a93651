"""Writes any row that a reader can give as one line of strict JSON."""

import base64
import json
import math
from datetime import date, time
from typing import Any

# Valid in a JSON string, but many programs split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def json_line(value: Any) -> bytes:
    """Without the line's end. Half a character, which UTF-8 cannot hold, stays an escape."""
    text = json.dumps(_as_json(value), ensure_ascii=False, allow_nan=False)
    return (text if text.isascii() else text.translate(_LINE_BREAKS)).encode(errors="backslashreplace")


def _as_json(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {str(key): _as_json(child) for key, child in value.items()}
        case list() | tuple():
            return list(map(_as_json, value))
        case bytes():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
    return str(value)
