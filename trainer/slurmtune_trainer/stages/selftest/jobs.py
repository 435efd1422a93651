"""The two jobs of `slurmtune doctor --train`. The first prepares the models, and the second runs the cases."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from slurmtune_api.checks import failed, ok, warning
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.report import Report
from slurmtune_trainer.core.files import remove, write_text
from slurmtune_trainer.core.redact import redacted, secrets_of
from slurmtune_trainer.launcher.allocation import hosts_rendezvous, reserve_port
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.selftest.cases import CASES, Case
from slurmtune_trainer.stages.selftest.inputs import FOR_CPUS, FOR_GPUS, Scale
from slurmtune_trainer.stages.selftest.relay import RemoteWorker, follow
from slurmtune_trainer.stages.selftest.results import FINGERPRINT, CaseResult, results_file, work_folder
from slurmtune_trainer.stages.selftest.suite import Suite, prepare_case
from slurmtune_trainer.stages.selftest.workers import CaseError, LocalWorker, Workers
from slurmtune_trainer.training.distributed import rendezvous

log = logging.getLogger(__name__)
_HANG_SECONDS = 240  # compiling sends no heartbeat
_RENDEZVOUS_SECONDS = 300


def before_gpus(job: Job) -> None:
    remove(folder := _folder(job.spec))
    for case in CASES:
        job.reporter.set_activity(f"making the {case.family} model")
        prepare_case(case, job.spec, folder, _scale(job.spec))
    job.reporter.report(Report(fingerprint=FINGERPRINT, next="train"))


def on_gpus(job: Job) -> None:
    rank_info, store = job.rank_info, rendezvous(job.rank_info, _RENDEZVOUS_SECONDS)
    with ExitStack() as stack:
        if is_host := hosts_rendezvous(rank_info.local_rank):
            store.set("port", str(stack.enter_context(reserve_port()).getsockname()[1]))
        own = LocalWorker(rank_info, int(store.get("port")))
        if rank_info.rank == 0:
            others = [RemoteWorker(store, rank) for rank in range(1, rank_info.world_size)]
            hang_seconds = min(job.spec.hang_timeout_seconds, _HANG_SECONDS)
            stack.callback(remove, _folder(job.spec))
            with closing(Workers([own, *others], job.spec, hang_seconds, job.reporter.heartbeat)) as workers:
                _direct(job, Suite(job.spec, _folder(job.spec), _scale(job.spec), workers))
            for other in others:
                other.dismiss()
        else:
            follow(store, rank_info.rank, own, job.reporter.heartbeat)
    # The store goes with its host, so that one leaves last.
    if is_host:
        store.wait([f"left/{rank}" for rank in range(rank_info.world_size) if rank != rank_info.rank])
    else:
        store.set(f"left/{rank_info.rank}", "")


def _direct(job: Job, suite: Suite) -> None:
    results, secrets = suite.results, secrets_of(job.spec.model_dump())

    def save() -> None:
        for case in results.cases:
            case.problems = [redacted(problem, secrets) for problem in case.problems]
            case.trace = case.trace and redacted(case.trace, secrets)
        write_text(Path(results_file(job.spec.directory, job.spec.job)), results.model_dump_json(indent=2))

    def announce(case: Case) -> None:
        save()  # so that a job that is killed leaves what it found
        job.reporter.set_activity(f"case {CASES.index(case) + 1} of {len(CASES)}: {case.name}")

    job.reporter.set_activity("starting the workers")
    try:
        suite.start()
        run_cases(suite, CASES, job.spec.selftest_seconds or math.inf, announce)
    except CaseError as error:
        results.cases.append(CaseResult(name="start", result="failed", problems=[str(error)], trace=error.trace))
    results.is_complete = True
    save()
    levels = {case.result for case in results.cases}
    level = failed if "failed" in levels else warning if "warning" in levels else ok
    check = level(results.summary())
    job.reporter.report(Report(checks={"training": check}, fingerprint=FINGERPRINT, next="done"))


def run_cases(suite: Suite, cases: Iterable[Case], seconds: float, announce: Callable[[Case], None]) -> None:
    """A case begins only if one of the usual length would end in time. Hangs add to the time, so they hide no case."""
    began = time.monotonic()
    for case in cases:
        taken = [result.seconds for result in suite.results.cases if result.result != "skipped"]
        left = seconds + min(suite.hung_seconds, 2 * _HANG_SECONDS) - (time.monotonic() - began)
        if taken and statistics.median(taken) > left:
            suite.results.cases.append(CaseResult(name=case.name, result="skipped", problems=["no time: raise --for"]))
            continue
        announce(case)
        result = suite.check(case)
        log.info("%s: %s in %.0f s. %s", case.name, result.result, result.seconds, "; ".join(result.problems))


def _folder(spec: JobSpec) -> Path:
    return Path(work_folder(spec.scratch))


def _scale(spec: JobSpec) -> Scale:
    return FOR_GPUS if spec.hardware.gpus and not spec.hardware.emulated else FOR_CPUS
