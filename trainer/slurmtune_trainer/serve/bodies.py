"""A request's body, decompressed and as UTF-8, or OpenAI's error. Both engines read theirs here."""

import asyncio
import json
import re
import zlib

from aiohttp import web

from slurmtune_trainer.serve.front import MAX_REQUEST_BYTES, RefusalError

_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


async def read_body(request: web.Request) -> bytes:
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise _too_large() from error
    if encoding := request.headers.get("Content-Encoding"):
        body = await asyncio.to_thread(_decompressed, body, encoding.lower())
    return body if is_upload(request) else await asyncio.to_thread(_as_utf8, body, request.charset or "utf-8")


def is_upload(request: web.Request) -> bool:
    return request.content_type == "multipart/form-data"


def _decompressed(body: bytes, encoding: str) -> bytes:
    """aiohttp would do this as it parses, and answer a false encoding itself, in plain text."""
    if encoding in ("br", "zstd"):
        raise RefusalError(f"Content-Encoding {encoding} is not supported. Use gzip, or none.")
    if not body or encoding not in ("gzip", "deflate"):
        return body
    # Some clients send deflate without zlib's header.
    window_bits = 16 + zlib.MAX_WBITS if encoding == "gzip" else zlib.MAX_WBITS * (1 if body[0] & 15 == 8 else -1)
    stream, false_encoding = zlib.decompressobj(window_bits), f"The body is not {encoding}. Correct Content-Encoding."
    try:
        body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise RefusalError(false_encoding) from error
    if len(body) > MAX_REQUEST_BYTES:
        raise _too_large()
    if not stream.eof:
        raise RefusalError(false_encoding)
    return body


def _as_utf8(body: bytes, charset: str) -> bytes:
    try:
        body = body.decode(charset).encode()
    except (LookupError, ValueError) as error:
        raise RefusalError(
            "The body is not in the charset of its Content-Type, or that is unknown. Use UTF-8."
        ) from error
    if _ESCAPED_SURROGATE.search(body):
        try:
            json.dumps(json.loads(body), ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise RefusalError("The body holds half a character (a lone surrogate). Remove it.") from error
        except (ValueError, RecursionError) as error:
            raise RefusalError("The body is not valid JSON.") from error
    return body


def _too_large() -> RefusalError:
    return RefusalError(f"The body is over the limit of {MAX_REQUEST_BYTES >> 20} MiB.", 413)
