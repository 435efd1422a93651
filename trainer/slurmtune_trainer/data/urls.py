"""The files behind a URL. Messages are public, so they show neither its credentials nor its query."""

import shutil
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse, IncompleteRead, InvalidURL
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from slurmtune_api.exits import Exit
from slurmtune_trainer.data.locations import DataFile, check_no_splits, is_glob
from slurmtune_trainer.data.splits import files_of_split, may_hold_rows
from slurmtune_trainer.errors import InputError, StageError, explain
from slurmtune_trainer.redact import public_name

_TIMEOUT_SECONDS = 60
_HTTP_ERRORS = (OSError, HTTPException, ValueError)
_S3_ERRORS = (Exception,)  # botocore's share no narrower base


def http_files(url: str, split: str) -> list[DataFile]:
    name = public_name(url)
    check_no_splits(name, split)

    def version() -> str | None:
        # Not HEAD, which a signed URL does not permit. The body is left unread.
        with _download_errors(name), _get(url) as response:
            tag = response.headers["ETag"] or response.headers["Last-Modified"]
            return f"{url} {tag} {response.length}" if tag else None

    def fetch(scratch: Path) -> Path:
        with _download_errors(name), _get(url) as response, scratch.open("wb") as file:
            if response.headers.get_content_type() == "text/html":
                raise InputError("InvalidDataset", f"{name} is a web page. Use the address of the raw file.")
            shutil.copyfileobj(response, file)
            if response.length:
                raise IncompleteRead(b"")
        return scratch

    return [DataFile(name, version, fetch)]


def _get(url: str) -> HTTPResponse:
    parts = urlsplit(url)
    path, query = (quote(text, safe="%/:=&?~+!$,;'@()*[]") for text in (parts.path, parts.query))
    request = Request(parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query=query).geturl())
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {b64encode(login.encode()).decode()}")
    response: HTTPResponse = urlopen(request, timeout=_TIMEOUT_SECONDS)
    return response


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
    """The library's own words and traceback are left out, since they may hold the whole URL."""
    try:
        yield
    except caught as error:
        if explain(error):
            raise
        raise _failure(name, error) from None


def _failure(name: str, error: Exception) -> StageError:
    status = error.code if isinstance(error, HTTPError) else 0
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return InputError("DatasetNotFound", f"{name} does not exist. Check the URL.")
    if status in (400, 401, 403) or isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return InputError("DatasetNotFound", f"{name} may not be read. Check the credentials, or sign the URL again.")
    if isinstance(error, InvalidURL | ValueError):
        return InputError("InvalidDataset", f"{name} is no valid URL. Percent-encode its special characters.")
    cause = error.reason if isinstance(error, URLError) else error
    why = f"HTTP {status}" if status else getattr(cause, "strerror", None) or type(cause).__name__
    advice = f"Could not download {name}: {why}. Check the server, and the network of the node."
    return StageError(Exit.CRASHED, advice, reason="DatasetUnreachable")
