"""Downloading from the Hugging Face Hub, and saying why it refused."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError

from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import InputError, StageError, explain, first_line

_TOKEN_ADVICE = "set HF_TOKEN in env to a token that has access"


def download_model(source: str, revision: str | None, patterns: list[str]) -> Path:
    with hub_errors("Model", source):
        unwanted = ["*/*", "consolidated*"]
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns=unwanted))


@contextmanager
def hub_errors(kind: Literal["Model", "Dataset"], source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explain(error):
            raise
        raise _refusal(kind, source, error) from error


def _refusal(kind: str, source: str, error: Exception) -> StageError:
    causes = list(_causes(error))
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return InputError(f"{kind}Gated", f"{source} is gated. Accept its terms on the Hub, and {_TOKEN_ADVICE}.")
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return InputError(f"{kind}NotFound", f"{source} has no such revision. Check revision.")
    statuses = {cause.response.status_code for cause in causes if isinstance(cause, HfHubHTTPError)}
    unknown = isinstance(error, HFValidationError) or type(error).__name__ == "DatasetNotFoundError"
    if unknown or statuses & {401, 403, 404}:
        return InputError(
            f"{kind}NotFound",
            f"The Hub has no {kind.lower()} {source} that this run may read. Check the name; a path must be "
            f"absolute. If it is private, {_TOKEN_ADVICE}.",
        )
    if os.getenv("HF_HUB_OFFLINE", "0") != "0":
        return InputError(f"{kind}NotFound", f"{source} is not in the cache, and HF_HUB_OFFLINE is set. Download it.")
    if isinstance(error, ValueError) or type(error).__module__.startswith("datasets"):
        return InputError(f"Invalid{kind}", f"{source}: {' '.join(str(error).split())[:400]}")
    return StageError(
        Exit.CRASHED,
        f"Could not get {source} from the Hub: {first_line(causes[-1])}. Check the network of the node.",
        reason="HubUnreachable",
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
