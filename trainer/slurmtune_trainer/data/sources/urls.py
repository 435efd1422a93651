"""The files behind a URL. Messages are public, so they show neither its credentials nor its query."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError, as_stage_error
from slurmtune_trainer.core.offline import IF_NO_NETWORK
from slurmtune_trainer.core.redact import describe, public_name
from slurmtune_trainer.data.sources.locations import DataFile, check_no_splits, files_of_split, is_glob, may_hold_rows

_TIMEOUT_SECONDS = 60
_HTTP_ERRORS = (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL)
_S3_ERRORS = (Exception,)  # botocore's share no narrower base


def http_files(url: str, split: str) -> list[DataFile]:
    name = public_name(url)
    check_no_splits(name, split)

    def version() -> str | None:
        # Not HEAD, which a signed URL does not permit. The body is left unread.
        with _download_errors(name), _get(url) as response:
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified")
            return f"{url} {tag} {response.headers.get('Content-Length')}" if tag else None

    def fetch(scratch: Path) -> Path:
        with _download_errors(name), _get(url) as response, scratch.open("wb") as file:
            if response.headers.get("Content-Type", "").lower().startswith("text/html"):
                raise InputError("InvalidDataset", f"{name} is a web page. Use the address of the raw file.")
            file.writelines(response.iter_raw())
        return scratch

    return [DataFile(name, version, fetch)]


@contextmanager
def _get(url: str) -> Iterator[httpx2.Response]:
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # at INFO it logs the whole URL
    as_stored = {"Accept-Encoding": "identity"}
    with httpx2.stream("GET", url, headers=as_stored, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        yield response.raise_for_status()


def s3_files(url: str, split: str) -> list[DataFile]:
    import fsspec  # type: ignore[import-untyped]

    name = public_name(url)
    if name != url:
        raise InputError("InvalidDataset", f"{name}: an s3 URL takes no credentials or query. Set AWS_* in env.")
    try:
        store = fsspec.filesystem("s3", use_listings_cache=False)
    except ImportError as error:
        raise InputError("PackageMissing", f"{name} needs s3fs. Install it where the job runs.") from error
    key = url.removeprefix("s3://").rstrip("/")
    with _download_errors(name, _S3_ERRORS):
        if store.isdir(key):
            inside = [path.lstrip("/").removeprefix(f"{key}/") for path in store.find(key)]
            keys = [f"{key}/{path}" for path in files_of_split(name, inside, split)]
        else:
            check_no_splits(name, split)
            matches = store.glob(key) if is_glob(key) and not store.exists(key) else []
            keys = [path.lstrip("/") for path in sorted(matches) if may_hold_rows(path)] or [key]
    return [_s3_file(store, key) for key in keys]


def _s3_file(store: Any, key: str) -> DataFile:
    name = f"s3://{key}"

    def version() -> str:
        with _download_errors(name, _S3_ERRORS):
            return str(store.ukey(key))

    def fetch(scratch: Path) -> Path:
        with _download_errors(name, _S3_ERRORS):
            store.get_file(key, str(scratch))
        return scratch

    return DataFile(name, version, fetch)


@contextmanager
def _download_errors(name: str, caught: tuple[type[Exception], ...] = _HTTP_ERRORS) -> Iterator[None]:
    """The library's message and traceback are left out, since they may hold the whole URL."""
    try:
        yield
    except caught as error:
        if as_stage_error(error):
            raise
        raise _failure(name, error) from None


def _failure(name: str, error: Exception) -> StageError:
    status = error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else 0
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return InputError("DatasetNotFound", f"{name} does not exist. Check the URL.")
    if status in (400, 401, 403) or isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return InputError("DatasetNotFound", f"{name} may not be read. Check the credentials, or sign the URL again.")
    if isinstance(error, httpx2.InvalidURL | ValueError):
        return InputError("InvalidDataset", f"{name} is no valid URL. Percent-encode its special characters.")
    is_free_of_the_url = isinstance(error, httpx2.ConnectError | httpx2.RemoteProtocolError)
    why = f"HTTP {status}" if status else describe(error) if is_free_of_the_url else type(error).__name__
    advice = f"Could not download {name}: {why}. Check the server, and the network of the node."
    advice += "" if status else f" {IF_NO_NETWORK}"
    return StageError(Exit.CRASHED, advice, reason="DatasetUnreachable")
