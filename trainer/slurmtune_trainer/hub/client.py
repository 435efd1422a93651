"""Downloads from the Hugging Face Hub, and turns its errors into messages that say what to do."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from huggingface_hub import HfFileSystem, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from slurmtune_api.exits import Exit
from slurmtune_api.units import SEND_IT
from slurmtune_trainer.core.errors import InputError, StageError, as_stage_error, first_line
from slurmtune_trainer.core.offline import IF_NO_NETWORK, not_fetched, offline_copies

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_TOKEN_ADVICE = "set HF_TOKEN in env to a token that has access"
_RATE_ADVICE = "Set HF_TOKEN in env: without a token, all who share an IP address share one limit"
# The Hub counts requests in windows of five minutes.
_MAX_WAITS, _DEFAULT_WAIT_SECONDS, _MAX_WAIT_SECONDS = 5, 60, 900


def download_model(source: str, revision: str | None, patterns: list[str]) -> Path:
    def download() -> Path:
        unwanted = ["*/*", "consolidated*"]
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns=unwanted))

    return call_hub("Model", source, download)


def call_hub(kind: Literal["Model", "Dataset"], source: str, call: Callable[[], Result]) -> Result:
    """Waits out rate limits. huggingface_hub does so for a file's content, but not when it looks up a repository."""
    with hub_errors(kind, source):
        for _ in range(_MAX_WAITS):
            try:
                return call()
            except Exception as error:
                seconds = _rate_limit_seconds(error)
                if seconds is None or seconds > _MAX_WAIT_SECONDS:
                    raise
            log.warning("The Hub's rate limit is reached, so %s waits for %d s. %s.", source, seconds, _RATE_ADVICE)
            time.sleep(seconds + 1)  # the header's seconds are rounded
        return call()


def _rate_limit_seconds(error: Exception) -> int | None:
    """How long the Hub asks to wait, if the error comes from a 429."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 429:
            headers = cause.response.headers
            if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
                return limit.reset_in_seconds
            return int(after) if (after := headers.get("Retry-After", "")).isdecimal() else _DEFAULT_WAIT_SECONDS
    return None


@contextmanager
def hub_errors(kind: Literal["Model", "Dataset"], source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if as_stage_error(error):
            raise
        raise _as_stage_error(kind, source, error) from error


def _as_stage_error(kind: str, source: str, error: Exception) -> StageError:
    if (seconds := _rate_limit_seconds(error)) is not None:
        message = f"The Hub's rate limit holds up {source} for another {seconds} s. {_RATE_ADVICE}."
        return StageError(Exit.CRASHED, message, reason="HubUnreachable")
    causes = list(_causes(error))
    # Such a name may be a Hub id too, so this is said only once the Hub has not given it.
    is_file = re.search(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|txt|jinja)(\.(gz|bz2|xz|zst))?$", source, re.IGNORECASE)
    if_a_path = f" It looks like a relative path, which a cluster takes for a Hub id: {SEND_IT}." if is_file else ""
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return InputError(f"{kind}Gated", f"{source} is gated. Accept its terms on the Hub, and {_TOKEN_ADVICE}.")
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return InputError(f"{kind}NotFound", f"{source} has no such revision. Check revision.")
    statuses = {cause.response.status_code for cause in causes if isinstance(cause, HfHubHTTPError)}
    unknown = isinstance(error, HFValidationError) or type(error).__name__ == "DatasetNotFoundError"
    if unknown or statuses & {401, 403, 404}:
        usual = f" Check the name. If it is private, {_TOKEN_ADVICE}. A path must be absolute: see slurmtune submit."
        problem = f"The Hub has no {kind.lower()} {source} that this run may read."
        return InputError(f"{kind}NotFound", problem + (if_a_path or usual))
    if offline_copies() and not if_a_path:
        return not_fetched(f"The {kind.lower()} {source}")
    if os.getenv("HF_HUB_OFFLINE", "0") != "0":
        problem = f"{source} is not in the cache, and HF_HUB_OFFLINE is set."
        return InputError(f"{kind}NotFound", problem + (if_a_path or " Download it."))
    if isinstance(error, ValueError) or type(error).__module__.startswith("datasets"):
        return InputError(f"Invalid{kind}", f"{source}: {' '.join(str(error).split())[:400]}")
    problem = f"Could not get {source} from the Hub: {first_line(causes[-1])}. Check the network of the node."
    return StageError(Exit.CRASHED, problem + (if_a_path or f" {IF_NO_NETWORK}"), reason="HubUnreachable")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def model_snapshot(source: str, revision: str | None, patterns: list[str]) -> Path:
    folder = download_model(source, revision, patterns)
    try:
        listed = get_cached_repo_tree(source, revision=folder.name)
    except CachedRepoTreeNotFoundError:  # offline, in a cache that another tool filled
        return folder
    for file in listed:
        if (path := folder / file.path).exists() and path.stat().st_size != file.size:
            log.warning("Downloading %s again, since it is damaged", path)
            redownload = partial(hf_hub_download, source, file.path, revision=folder.name, force_download=True)
            call_hub("Model", source, redownload)
    return folder


def dataset_file(source: str, url: str) -> Path:
    """`url` is an hf:// URL from `datasets`. Checks the size, since a file truncated at a line end still parses."""
    from datasets import DownloadConfig, DownloadManager, config

    def download() -> Path:
        path = Path(DownloadManager().download(url))
        if path.stat().st_size != HfFileSystem(endpoint=config.HF_ENDPOINT).size(url):
            log.warning("Downloading %s again, since it is damaged", path)
            DownloadManager(download_config=DownloadConfig(force_download=True)).download(url)
        return path

    return call_hub("Dataset", source, download)
