"""Pushes a result to the Hugging Face Hub, and checks beforehand that the token allows it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from slurmtune_api.evaluation import HubTarget
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError, as_stage_error
from slurmtune_trainer.core.files import MANIFEST, size_of
from slurmtune_trainer.core.offline import offline_copies
from slurmtune_trainer.core.redact import describe

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
TIMEOUT_SECONDS = 120.0
SLOWEST_BYTES_PER_SECOND = 250_000
_ADVICE = "Set HF_TOKEN in env to a token with write access"
# Other files in the repository stay, but these would be loaded in place of a new model's weights.
_OLD_WEIGHTS = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors*", "model-*-of-*.safetensors"]


def check_token(target: HubTarget) -> None:
    with _hub_errors(target):
        validate_repo_id(target.repo)
        api = _client(target)
        _with_timeout(TIMEOUT_SECONDS, lambda: _check_access(api, target), heartbeat=lambda: None)


def push(folder: Path, target: HubTarget, message: str, heartbeat: Callable[[], None]) -> None:
    api = _client(target)
    size = size_of(folder)
    replaced = None if (folder / "adapter_config.json").exists() else _OLD_WEIGHTS

    def upload() -> None:
        with _hub_errors(target):
            api.create_repo(target.repo, private=target.private, exist_ok=True)
            api.upload_folder(
                repo_id=target.repo,
                folder_path=folder,
                commit_message=message,
                ignore_patterns=[MANIFEST],
                delete_patterns=replaced,
            )

    _with_timeout(5 * TIMEOUT_SECONDS + size / SLOWEST_BYTES_PER_SECOND, upload, heartbeat)
    log.info("Pushed %s to the Hub as %s", folder, target.repo)


def _client(target: HubTarget) -> HfApi:
    if not (token := get_token()):
        raise InputError("HubTokenMissing", f"output.hub needs a token to push to {target.repo}. {_ADVICE}.")
    if not (token.isascii() and token.isprintable()):
        raise InputError("HubTokenInvalid", f"HF_TOKEN holds characters that no token has. {_ADVICE}.")
    return HfApi(token=token)


def _check_access(api: HfApi, target: HubTarget) -> None:
    try:
        api.auth_check(target.repo, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        # Only now, as the Hub limits the rate of whoami strictly.
        denial = _denial_reason(api.whoami(), target.repo.partition("/")[0])
        if not denial and error.response.status_code == 403:
            denial = "the repository exists, and is closed to it"
        if denial:
            raise InputError(
                "HubWriteDenied", f"The token cannot write to {target.repo}: {denial}. {_ADVICE}, or change the repo."
            ) from None


def _denial_reason(account: dict[str, Any], namespace: str) -> str | None:
    """Why this token cannot create a repository there. What whoami does not tell is left to the push."""
    token = account.get("auth", {}).get("accessToken", {})
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", [])}
    if token.get("role") == "read":
        return "it is a read token"
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", [])
        writable = [scope["entity"].get("name") for scope in scopes if "repo.write" in scope["permissions"]]
        if not any(name is None or name.lower() == namespace.lower() for name in writable):
            return f"it is fine-grained, without write access to the repositories of {namespace}"
    elif namespace.lower() not in (account["name"].lower(), *roles):
        return f"it belongs to {account['name']}, who is not {namespace} or a member of it"
    if roles.get(namespace.lower()) == "read":
        return f"{account['name']} may only read in {namespace}"
    return None


def _with_timeout(seconds: float, work: Callable[[], None], heartbeat: Callable[[], None]) -> None:
    """The Hub's client waits for ever on a silent server, and our heartbeats would hide that from the watchdog."""
    outcome: Future[None] = Future()

    def attempt() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    deadline = time.monotonic() + seconds
    threading.Thread(target=attempt, daemon=True).start()
    while time.monotonic() < deadline:
        heartbeat()
        if wait([outcome], HEARTBEAT_SECONDS).done:
            return outcome.result()
    raise _unreachable(f"it had not finished after {seconds:.0f} seconds")


@contextmanager
def _hub_errors(target: HubTarget) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if as_stage_error(error) or isinstance(error, FileNotFoundError):
            raise
        raise _as_stage_error(target, error) from None


def _as_stage_error(target: HubTarget, error: Exception) -> StageError:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    cause = describe(getattr(error, "server_message", None) or error)
    if isinstance(error, OfflineModeIsEnabled):
        if offline_copies():
            return InputError("HubRefused", "output.hub cannot push, since the profile is offline. Leave it out.")
        return InputError("HubRefused", "output.hub cannot push while HF_HUB_OFFLINE is set. Remove one of them.")
    if isinstance(error, HFValidationError):
        return InputError("HubRefused", f"{target.repo} is no valid name on the Hub: {cause}. Change output.hub.repo.")
    if status == 401:
        return InputError("HubTokenInvalid", f"The Hub does not accept the token: it is wrong or expired. {_ADVICE}.")
    if status in (403, 404):
        return InputError("HubWriteDenied", f"The Hub refused to write {target.repo}: {cause}. {_ADVICE}.")
    if (status and status < 500 and status not in (408, 409, 412, 429)) or type(error) is ValueError:
        return InputError("HubRefused", f"The Hub refused {target.repo}: {cause}. Fix that, then rerun.")
    return _unreachable(cause)


def _unreachable(why: str) -> StageError:
    message = f"Could not work with the Hub: {why}. Check the network of the node."
    return StageError(Exit.CRASHED, message, reason="HubUnreachable")
