"""An endpoint's job: start the engine, and answer until told to stop or left idle."""

import asyncio
import logging
import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.order import KEY_VARIABLE, Order
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.errors import InputError, StageError
from slurmtune_trainer.fingerprint import stamp
from slurmtune_trainer.job import Job
from slurmtune_trainer.launcher.allocation import LISTEN_VARIABLE
from slurmtune_trainer.records import load
from slurmtune_trainer.serve import vllm
from slurmtune_trainer.serve.front import Engine, front, listen
from slurmtune_trainer.serve.idleness import Idleness, idle_file
from slurmtune_trainer.serve.menu import Menu, menu_file

log = logging.getLogger(__name__)
_TICK_SECONDS, _TICKS_PER_NOTE = 0.25, 40


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()  # a Secret made with echo ends in a newline
    if not (key and key.isascii() and key.isprintable()):
        raise InputError("InvalidApiKey", "The API key is empty, or has characters that no header takes. Change it.")
    return key


def stamp_file(order: Order) -> Path:
    return Path(order.directory, "stamp")


def stamp_of(menu: Menu) -> str:
    """Changes when a file that the endpoint loads does, or goes."""
    folders = [menu.model, *(folder for one in menu.served for folder in (one.adapter, one.tokenizer) if folder)]
    return stamp(*map(Path, folders))


def serve(job: Job) -> None:
    menu, stamped = load(Menu, menu_file(job.order)), stamp_file(job.order)
    is_intact = menu and stamped.exists() and stamped.read_text(encoding="utf-8") == stamp_of(menu)
    if not (menu and is_intact and all(Path(program).exists() for program in menu.vllm[:1])):
        raise StageError(Exit.FILES_MISSING, "The model, an adapter or the engine has changed or gone since prepare.")
    job.busy("loading the model")
    asyncio.run(_answer(job, menu, api_key()))


async def _answer(job: Job, menu: Menu, key: str) -> None:
    async with _engine(job, menu) as engine:
        idleness = Idleness(idle_file(job.order))
        runner = front(engine, key, job.order.job, idleness)
        port = await listen(runner, os.environ[LISTEN_VARIABLE] or None)
        log.info("Serving %s on port %d", ", ".join(one.name for one in menu.served), port)
        job.report(Report(progress=Progress(), port=port))
        try:
            with job.deferring_signals():
                await _until_over(job, idleness)
        finally:
            idleness.store()
            await runner.cleanup()


def _engine(job: Job, menu: Menu) -> AbstractAsyncContextManager[Engine]:
    if menu.vllm:
        return vllm.running(job, menu)
    from slurmtune_trainer.serve import completions

    return completions.running(job, menu)


async def _until_over(job: Job, idleness: Idleness) -> None:
    assert job.order.serving
    ticks = 0
    while idleness.seconds < job.order.serving.idle_seconds:
        if job.stop_requested:
            raise StageError(Exit.STOPPED, "Stopped.")
        await asyncio.sleep(_TICK_SECONDS)
        job.beat()
        if not (ticks := (ticks + 1) % _TICKS_PER_NOTE):
            await asyncio.to_thread(idleness.store)
    raise StageError(Exit.IDLE, f"No request has come for {idleness.seconds:.0f} seconds.")
