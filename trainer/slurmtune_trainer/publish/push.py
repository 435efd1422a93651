"""Pushing a result to the Hugging Face Hub, and finding out beforehand whether the token allows it."""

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

from slurmtune_api.aftermath import HubTarget
from slurmtune_api.exits import Exit
from slurmtune_trainer.errors import InputError, StageError, explain
from slurmtune_trainer.files import MANIFEST
from slurmtune_trainer.redact import describe

log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
ANSWER_SECONDS = 120.0
SLOWEST_BYTES_PER_SECOND = 250_000
_ADVICE = "Set HF_TOKEN in env to a token with write access"
# Whatever else stands in the repository stays, but these would be loaded in place of a new model's weights.
_OLD_WEIGHTS = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors*", "model-*-of-*.safetensors"]


def check_token(target: HubTarget) -> None:
    with _hub_errors(target):
        validate_repo_id(target.repo)
        api = _client(target)
        _within(ANSWER_SECONDS, lambda: _check_access(api, target), beat=lambda: None)


def push(folder: Path, target: HubTarget, message: str, beat: Callable[[], None]) -> None:
    api = _client(target)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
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

    _within(5 * ANSWER_SECONDS + size / SLOWEST_BYTES_PER_SECOND, upload, beat)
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
        obstacle = _obstacle(api.whoami(), target.repo.partition("/")[0])
        if not obstacle and error.response.status_code == 403:
            obstacle = "the repository exists, and is closed to it"
        if obstacle:
            raise InputError(
                "HubWriteDenied", f"The token cannot write to {target.repo}: {obstacle}. {_ADVICE}, or change the repo."
            ) from None


def _obstacle(account: dict[str, Any], namespace: str) -> str | None:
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


def _within(seconds: float, work: Callable[[], None], beat: Callable[[], None]) -> None:
    """The Hub's client waits for ever on a silent server, and the beats would hide that from the watchdog."""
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
        beat()
        if wait([outcome], BEAT_SECONDS).done:
            return outcome.result()
    raise _unreachable(f"it had not finished after {seconds:.0f} seconds")


@contextmanager
def _hub_errors(target: HubTarget) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explain(error) or isinstance(error, FileNotFoundError):
            raise
        raise _refusal(target, error) from None


def _refusal(target: HubTarget, error: Exception) -> StageError:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    said = describe(getattr(error, "server_message", None) or error)
    if isinstance(error, OfflineModeIsEnabled):
        return InputError("HubRefused", "output.hub cannot push while HF_HUB_OFFLINE is set. Remove one of them.")
    if isinstance(error, HFValidationError):
        return InputError("HubRefused", f"{target.repo} is no valid name on the Hub: {said}. Change output.hub.repo.")
    if status == 401:
        return InputError("HubTokenInvalid", f"The Hub does not accept the token: it is wrong or expired. {_ADVICE}.")
    if status in (403, 404):
        return InputError("HubWriteDenied", f"The Hub refused to write {target.repo}: {said}. {_ADVICE}.")
    if (status and status < 500 and status not in (408, 409, 412, 429)) or type(error) is ValueError:
        return InputError("HubRefused", f"The Hub refused {target.repo}: {said}. Fix that, then rerun.")
    return _unreachable(said)


def _unreachable(why: str) -> StageError:
    message = f"Could not work with the Hub: {why}. Check the network of the node."
    return StageError(Exit.CRASHED, message, reason="HubUnreachable")
