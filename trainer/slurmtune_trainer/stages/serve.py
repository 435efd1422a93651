"""An endpoint's job: start the engine, and answer until told to stop or left idle."""

import asyncio
import logging
import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import KEY_VARIABLE, JobSpec
from slurmtune_api.report import Report
from slurmtune_api.results import Progress
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.records import load
from slurmtune_trainer.hub.fingerprint import stamp
from slurmtune_trainer.launcher.allocation import LISTEN_VARIABLE
from slurmtune_trainer.serving import vllm
from slurmtune_trainer.serving.catalog import Catalog, catalog_file
from slurmtune_trainer.serving.gateway import Handler, IdleTimer, gateway, idle_file, listen
from slurmtune_trainer.stages.job import Job

log = logging.getLogger(__name__)
_TICK_SECONDS, _TICKS_PER_IDLE_SAVE = 0.25, 40


def api_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()  # a Secret made with echo ends in a newline
    if not (key and key.isascii() and key.isprintable()):
        raise InputError("InvalidApiKey", "The API key is empty, or has characters that no header takes. Change it.")
    return key


def stamp_file(spec: JobSpec) -> Path:
    return Path(spec.directory, "stamp")


def stamp_of(catalog: Catalog) -> str:
    """Changes when a file that the endpoint loads is changed or removed."""
    folders = [catalog.model, *(folder for one in catalog.served for folder in (one.adapter, one.tokenizer) if folder)]
    return stamp(*map(Path, folders))


def serve(job: Job) -> None:
    catalog, stamped = load(Catalog, catalog_file(job.spec)), stamp_file(job.spec)
    is_intact = catalog and stamped.exists() and stamped.read_text(encoding="utf-8") == stamp_of(catalog)
    if not (catalog and is_intact and all(Path(program).exists() for program in catalog.vllm[:1])):
        raise StageError(Exit.FILES_MISSING, "The model, an adapter or the engine has changed or gone since prepare.")
    job.reporter.set_activity("loading the model")
    asyncio.run(_serve_requests(job, catalog, api_key()))


async def _serve_requests(job: Job, catalog: Catalog, key: str) -> None:
    async with _engine(job, catalog) as engine:
        idle_timer = IdleTimer(idle_file(job.spec))
        runner = gateway(engine, key, job.spec.job, idle_timer)
        port = await listen(runner, os.environ[LISTEN_VARIABLE] or None)
        log.info("Serving %s on port %d", ", ".join(one.name for one in catalog.served), port)
        job.reporter.report(Report(progress=Progress(), port=port))
        try:
            with job.stop.deferred():
                await _until_stopped_or_idle(job, idle_timer)
        finally:
            idle_timer.store()
            await runner.cleanup()


def _engine(job: Job, catalog: Catalog) -> AbstractAsyncContextManager[Handler]:
    if catalog.vllm:
        return vllm.running(catalog, job.spec, job.reporter)
    from slurmtune_trainer.serving import transformers_engine

    return transformers_engine.running(catalog, job.spec, job.reporter)


async def _until_stopped_or_idle(job: Job, idle_timer: IdleTimer) -> None:
    assert job.spec.serving
    ticks = 0
    while idle_timer.seconds < job.spec.serving.idle_seconds:
        if job.stop.requested:
            raise StageError(Exit.STOPPED, "Stopped.")
        await asyncio.sleep(_TICK_SECONDS)
        job.reporter.heartbeat()
        if not (ticks := (ticks + 1) % _TICKS_PER_IDLE_SAVE):
            await asyncio.to_thread(idle_timer.store)
    raise StageError(Exit.IDLE, f"No request has come for {idle_timer.seconds:.0f} seconds.")
