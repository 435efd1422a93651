"""One Weights & Biases run, which each job resumes by its id."""

import logging
import netrc
import os
from pathlib import Path
from urllib.parse import urlsplit

import wandb

from slurmtune_api.base import digest
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.files import write_text
from slurmtune_trainer.runtime.tracking.backend import DEFAULT_PROJECT, Backend, Entry, TrackedRun

log = logging.getLogger(__name__)

# W&B's own step must rise, so what a later job adds to the last step needs an axis of ours.
AXIS = "step"


class WeightsAndBiases(Backend):
    @staticmethod
    def check() -> None:
        if os.getenv("WANDB_MODE") in ("offline", "dryrun", "disabled"):
            return
        server = urlsplit(os.getenv("WANDB_BASE_URL") or "https://api.wandb.ai")
        if not (os.getenv("WANDB_API_KEY") or os.getenv("WANDB_IDENTITY_TOKEN_FILE") or _logged_in(server.netloc)):
            message = "tracking names wandb, but there is no key. Set WANDB_API_KEY in env, or WANDB_MODE to offline."
            raise InputError("TrackerNotConfigured", message)

    def __init__(self, run: TrackedRun) -> None:
        folder = Path(os.getenv("WANDB_DIR") or run.folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            project=os.getenv("WANDB_PROJECT") or DEFAULT_PROJECT,
            name=os.getenv("WANDB_NAME") or run.name,
            id=os.getenv("WANDB_RUN_ID") or digest([run.name, run.key]),
            resume="allow",
            dir=folder,
            config=run.config,
            # The job's output has its own log, so W&B must not capture the console.
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric(AXIS, hidden=True)
        self._run.define_metric("*", step_metric=AXIS)
        # Offline, no server tells how far earlier jobs came.
        self._mark = run.folder / "wandb" / f"{self._run.id}.next-step" if self._run.offline else None
        self._trains = run.first_step is not None
        if self._mark:
            self._next = int(self._mark.read_text()) if self._mark.exists() else 0
        else:
            # Not run.step, which can still be 0 just after a resume.
            self._next = int(self._run.summary.get(AXIS, -1)) + 1  # type: ignore[no-untyped-call]
            log.info("Tracking at %s", self._run.url)

    def holds(self, step: int, name: str) -> bool:
        return step < self._next

    def write(self, entries: list[Entry]) -> None:
        for entry in entries:
            step = max(entry.step, self._next) if self._trains or self._mark else None
            self._run.log({**entry.values, AXIS: entry.step}, step=step)
        if self._mark:
            write_text(self._mark, str(max(entries[-1].step, self._next) + 1))

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        wandb.teardown()


def _logged_in(host: str) -> bool:
    """`wandb login` keeps its key in .netrc, under the server's host and port."""
    try:
        return bool(netrc.netrc(os.getenv("NETRC") or Path.home() / ".netrc").authenticators(host))
    except (OSError, netrc.NetrcParseError):
        return False


BACKEND = WeightsAndBiases
