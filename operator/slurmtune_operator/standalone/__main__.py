"""The controller's job: python -m slurmtune_operator.standalone STORE JOB_ID"""

import asyncio
import logging
import signal
import sys
from contextlib import suppress
from pathlib import Path

from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import OutageError
from slurmtune_operator.standalone.controller import Controller
from slurmtune_operator.standalone.controller_request import log_path
from slurmtune_operator.standalone.one_pass import Sleep
from slurmtune_operator.standalone.profile import saved_profile
from slurmtune_operator.standalone.records import Records
from slurmtune_operator.standalone.store import Store

log = logging.getLogger(__name__)
_RETRY_SECONDS = 20
_LARGEST_LOG_BYTES = 2**20


async def control(controller: Controller, slurm: CommandClient, job_id: int, sleep: Sleep) -> None:
    """While Slurm is down, no successor can be queued, so this job stays."""
    while True:
        for notice in await controller.make_pass():
            log.warning("%s", notice)
        if controller.requeue_with:
            log.info("The queue has no place for a successor, so this job is requeued")
            with suppress(OutageError):
                if await slurm.requeue_self(job_id, *controller.requeue_with):
                    return
        elif controller.is_secured:
            return
        await sleep(_RETRY_SECONDS)


def main() -> None:
    folder, job_id = Path(sys.argv[1]), int(sys.argv[2])
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s job {job_id}: %(message)s")
    if not (profile := saved_profile(Records(folder))):
        raise SystemExit(f"This node finds no readable store in {folder}")
    store = Store(profile)
    with suppress(OSError):
        if log_path(store).stat().st_size > _LARGEST_LOG_BYTES:
            log_path(store).replace(log_path(store).with_suffix(".log.1"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the lease is given back
    slurm = CommandClient()
    with suppress(KeyboardInterrupt):
        asyncio.run(control(Controller(store, slurm, own_id=job_id), slurm, job_id, asyncio.sleep))


if __name__ == "__main__":
    main()
