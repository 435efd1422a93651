"""Walks one run through `decide`, with Slurm's answers written by the test."""

from datetime import UTC, datetime, timedelta

from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.report import Report
from slurmtune_operator.run.decide import Submit, after_submit, decide
from slurmtune_operator.run.jobs import plan_submission
from slurmtune_operator.run.workloads import behavior_of
from slurmtune_operator.slurm.protocol import SlurmJob
from support.objects import a_profile, a_run

FINGERPRINT = "a" * 16
SCORES = {"base": {"loss": 2, "accuracy": 0.5}, "tuned": {"loss": 1, "accuracy": 0.8}, "rows": 20, "prompts": 20}


class Scenario:
    def __init__(self, profile=None, parent=None, subject=None, **spec):
        """`parent` is the scenario of the run that this one starts from, or serves."""
        self.parent, self.probe = parent, None
        self.run, self.profile = subject or a_run(**spec), a_profile(**profile or {})
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.action = self.request = None
        self.look(None)

    @property
    def status(self):
        return self.run.status

    @property
    def job(self):
        return self.status.jobs[-1]

    @property
    def job_spec(self):
        return JobSpec.model_validate_json(self.request.environment["SLURMTUNE_ORDER"])

    @property
    def headline(self):
        return self.status.state, self.status.reason

    def look(self, seen=None, refusal=None):
        """One pass. A job that is decided on is submitted, unless Slurm answers with `refusal`."""
        runs = dict.fromkeys(behavior_of(self.run).dependencies(), self.parent.run) if self.parent else {}
        given = _contents(self.run, self.profile, *runs.values())
        decision = decide(self.run, self.profile, seen, self.now, runs, self.probe)
        self.action = submit = decision.action
        if isinstance(submit, Submit):
            job = plan_submission(self.run, decision.status, submit.site, submit.stage, submit.recovers, {}, self.now)
            job.record.id, self.request = 100 + job.record.sequence, job.request
            decision = after_submit(self.run, decision, refusal or job, self.now)
        assert given == _contents(self.run, self.profile, *runs.values()), "a decision changed its inputs"
        self.run.status = decision.status
        return self

    def sees(self, state, seconds=0, report=None, refusal=None, **facts):
        job = self.job
        known = {
            "comment": "" if report is None else Report(**report).model_dump_json(),
            "nodes": "" if state == "PENDING" else "node1",
            "time_limit_minutes": job.open.time_limit_minutes,
        }
        seen = SlurmJob(job.id, job.name, job.user, state, job.submit_time, run_seconds=seconds, **known | facts)
        return self.look(seen, refusal)

    def exits(self, code, seconds=0, refusal=None, **report):
        state = "COMPLETED" if code == Exit.DONE else "FAILED"
        return self.sees(state, seconds, report | {"final": True}, refusal, exit_code=code)

    def finishes(self, next_stage, seconds=0, fingerprint=FINGERPRINT, **options):
        scores = SCORES if next_stage == "done" else None
        files = {"train": [], "evaluate": ["adapter"], "done": ["adapter", "report.html"]}[next_stage]
        results = {"next": next_stage, "fingerprint": fingerprint, "scores": scores, "files": files}
        return self.exits(Exit.DONE, seconds, **results, **options)

    def edit(self, **changes):
        self.run.spec = self.run.spec.model_validate(self.run.spec.wire() | changes)
        self.run.metadata.generation += 1
        return self

    def annotate(self, name, value):
        self.run.metadata.annotations[f"slurmtune.dev/{name}"] = value
        return self

    def after(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self


def _contents(run, *others):
    return [run.spec.budget.limit, *(one and one.model_dump_json() for one in (run, *others))]


def training(profile=None, **spec):
    return Scenario(profile, **spec).finishes("train")


def succeeded(profile=None, **spec):
    return training(profile, **spec).finishes("evaluate", 3600).finishes("done", 360)
