"""The status of whatever has jobs: what users read, and the operator's own record of where the work stands."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from slurmtune_api.base import Model
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.headline import headline, headline_sentence
from slurmtune_api.meta import Condition
from slurmtune_api.profile import Connection
from slurmtune_api.report import Report
from slurmtune_api.results import Check, DataSummary, Failure, Plan, Progress, Scores, Stage

RunState = Literal[
    "Pending", "Preparing", "Queued", "Training", "Predicting", "Evaluating", "Suspended", "Succeeded", "Failed"
]
State = RunState | Literal["Starting", "Serving"]
_UNSCORED = "Trained. No rows were held out, so there are no scores."


class Note(Model):
    reason: str
    """The cause, as one CamelCase word."""
    message: str
    """A sentence with the cause and what to do."""


class OpenJob(Model):
    connection: Connection
    """Where and as whom the job was submitted, so that no edit can orphan it."""
    profile: str | None = None
    """The profile whose limits it counts against."""
    seal: str = ""
    """An HMAC that proves the operator wrote the connection."""
    time_limit_minutes: int
    """The longest that the job may run."""
    stop_grace_seconds: int
    """How long the job has to save when it is stopped."""
    price_per_hour: float | None = None
    """The price of a GPU hour when it was submitted."""
    budget: float | None = None
    """The run's budget when it was submitted."""
    shortened_for: float | None = None
    """The lower budget for which its time limit was cut."""
    placement: str
    """A digest of the placement that it was submitted with."""
    recovers: bool = False
    """The job only reads how the one before it ended, because Slurm no longer knows."""
    slurm_submit_time: datetime | None = None
    """When Slurm took the job. It tells the job from another with the same id, even after a rename."""
    stop_requested_at: datetime | None = None
    """When the operator decided to stop it."""
    exit_code: int | None = None
    """Slurm's exit code, while the report that goes with it is read from disk."""


class JobRecord(Model):
    id: int
    """Slurm's job id."""
    name: str
    """Slurm's job name."""
    sequence: int
    """The job's place among all jobs of this resource."""
    stage: Stage
    """The stage that it runs."""
    attempt: int
    """Which try at that stage it is, for its recipe."""
    recipe: str
    """A digest of the recipe that it was submitted with."""
    user: str
    """The Slurm user that it runs as."""
    state: str = "PENDING"
    """Slurm's state, or LOST if Slurm forgot the job before its end was seen."""
    reason: str | None = None
    """Slurm's reason, while the job waits."""
    outcome: str | None = None
    """How it ended: Completed, Stopped, or the reason of its failure."""
    gpus: int
    """GPUs that it holds."""
    gpu_hours: float = 0
    """GPUs times the time that Slurm allocated."""
    lost_gpu_hours: float | None = None
    """Of an interrupted job: the hours that went into no step that was kept. Known once the next job trains."""
    first_step: int | None = None
    """The step that it resumed from."""
    step_seconds: float | None = None
    """The mean time of its steps."""
    nodes: str | None = None
    """Nodes that it ran on."""
    submit_time: datetime
    """When it was submitted."""
    expected_start_time: datetime | None = None
    """When Slurm expects it to start, while it waits."""
    start_time: datetime | None = None
    """When it started."""
    end_time: datetime | None = None
    """When it ended."""
    open: OpenJob | None = None
    """What the operator needs until the job's outcome and hours are settled."""


class ResultMail(Model):
    sequence: int
    """The mail's place among all result mails of this resource."""
    result: str
    """What its subject says, such as Succeeded or Failed-GateFailed."""
    user: str
    """The address that it goes to."""
    profile: str
    """The profile whose Slurm sends it."""
    time: datetime
    """When the work ended."""
    state: Literal["Waiting", "Sending", "Sent", "NotSent"] = "Waiting"
    """Sent means that its job has ended, which is when Slurm calls its mail program."""
    job_id: int | None = None
    """The Slurm job whose end sends it."""
    message: str | None = None
    """Why it waits, or was not sent."""


class Inputs(Model):
    recipe: str = ""
    """A digest of the recipe, or of all that an endpoint's job is started with."""
    evaluation: str = ""
    """A digest of the evaluation and the output, or of the results that an endpoint serves."""
    placement: str = ""
    """A digest of the placement."""
    rerun: str = ""
    """The last value of the rerun annotation."""
    finish: bool | None = None
    """Whether spec.finish is set."""


class RetryState(Model):
    counts: dict[str, int] = {}
    """How often each reason has ended a job since the last progress."""
    furthest_step: int = 0
    """The highest checkpoint so far. Training that has fallen back makes no progress until it is past this."""
    node_strikes: dict[str, int] = {}
    """How many failed jobs each node is blamed for."""
    last: Note | None = None
    """Why the last job has to be repeated."""
    retry_at: datetime | None = None
    """The end of the back-off."""
    fatal: Note | None = None
    """Why the run has failed for good."""


Setbacks = RetryState  # its released name


class Parent(Model):
    fingerprint: str
    """The result of another run."""
    directory: str
    """The folder of that run."""

    @property
    def folder(self) -> str:
        return f"{self.directory}/{self.fingerprint}"


class Work(Model):
    inputs: Inputs = Inputs()
    """The spec that the work so far belongs to. An edit shows as a difference from it."""
    next: Stage | Literal["done"] = "prepare"
    """The stage to run, or to finish."""
    pinned: bool = False
    """Prepare keeps the fingerprint, and reads no input again."""
    site: str | None = None
    """A digest of the cluster, user and storage where the run was prepared."""
    directory: str | None = None
    """The run's folder there."""
    code: str | None = None
    """The copy of the trainer that prepare stored with the run."""
    parent: Parent | None = None
    """What model.fromRun stood for when this run began."""
    teacher: Parent | None = None
    """The same for distill.teacher.fromRun."""
    served: dict[str, Parent] = {}
    """The newest result of each run of an endpoint."""
    base: str | None = None
    """The name under which an endpoint serves their base model."""
    scoring_gpus: int = 1
    """How many GPUs evaluate needs: none if it has only to grade, merge or push."""
    failed_gate: str | None = None
    """The gate's verdict before the last edit, for history."""
    attempts: dict[str, int] = {}
    """Jobs submitted for each stage of the current recipe."""
    checkpoint_step: int = 0
    """The newest checkpoint that a job has reported."""
    spent_budget: float | None = None
    """The budget that a job ran up against."""
    setbacks: RetryState = RetryState()
    """The retry state: failures and back-off since the last edit."""
    mail_undecided: bool | None = None
    """The work ended while the spec or the profile could not say whether a result mail is wanted."""


class Display(Model):
    progress: str | None = None
    """The PROGRESS column."""
    gpu_hours: str | None = None
    """The GPU-HOURS column."""
    accuracy: str | None = None
    """Token accuracy. The ACCURACY column has the headline."""
    valid_calls: str | None = None
    """The VALID-CALLS column."""
    job: str | None = None
    """The JOB column."""


class Standing(Model):
    state: State | None = None
    """The current phase."""
    reason: str | None = None
    """One word for why it waits or failed: slurmtune's, or Slurm's own."""
    message: str | None = None
    """A sentence with the cause and what to do."""
    gpu_hours: float = 0
    """GPU hours of every job, the running one too. For a run, only those of this recipe."""
    cost: float | None = None
    """Those hours at the profile's price."""


class Outcome(Standing):
    state: RunState | None = None
    """The run's phase."""
    fingerprint: str | None = None
    """A hash of the recipe together with the content of its data, weights and tokenizer."""
    headline: str | None = None
    """The share of right answers before and after, with its metric named, such as exact 43% -> 87%."""
    accuracy: float | None = None
    """The tuned model's token accuracy on held-out rows, from 0 to 1."""
    selected_step: int | None = None
    """With training.select best, the step that the result is from."""
    finished_step: int | None = None
    """The step at which spec.finish ended training. The result is then not the whole run's, and has a fingerprint of
    its own."""
    adapter_path: str | None = None
    """The adapter's folder on the cluster. PEFT opens it as it is."""
    model_path: str | None = None
    """The folder of the whole model, after full tuning or a merge. Transformers opens it as it is."""
    report_path: str | None = None
    """report.html on the cluster."""
    answers_path: str | None = None
    """JSON Lines on the cluster: each scored row, with both models' answers and their marks."""
    predictions_path: str | None = None
    """Of the task predict, JSON Lines on the cluster: each row, with its prediction."""
    scores: Scores | None = None
    """The base and the tuned model on the same rows. scores.json beside the report has any that do not fit here."""


class WorkloadStatus(Standing):
    total_gpu_hours: float = 0
    """GPU hours over the resource's life, earlier recipes too."""
    log_path: str | None = None
    """The newest job's log on the cluster."""
    progress: Progress | None = None
    """How far the work has come."""
    failure: Failure | None = None
    """Where the last failure began."""
    jobs: list[JobRecord] = []
    """The newest 20 Slurm jobs, oldest first."""
    mails: list[ResultMail] | None = None
    """With RESULT in scheduling.mail.events, the newest 5 result mails, oldest first."""
    conditions: list[Condition] = []
    """Ready once succeeded, or while serving; Reconciling while work goes on; Stalled when failed or out of budget;
    Suspended; SlurmReachable, which is False during an outage; Stale once a fromRun has been retrained."""
    observed_generation: int = -1
    """The generation of the spec that this status is about."""
    display: Display = Display()
    """Values formatted for kubectl get."""
    work: Work = Work()
    """The operator's internal state. It is no part of the API."""


class RunStatus(Outcome, WorkloadStatus):
    data: DataSummary | None = None
    """What prepare found in the data."""
    plan: Plan | None = None
    """What training needs, worked out before any GPU is asked for."""
    warnings: list[str] | None = None
    """What prepare found that may not be meant, such as fields that are left out. The report has them in full."""
    checks: dict[str, Check] | None = None
    """What a run of slurmtune doctor found."""
    history: list[Outcome] = []
    """The newest 5 outcomes of earlier recipes, oldest first."""

    def absorb(self, report: Report, directory: str) -> None:
        """Copy in what a job reported. Paths are derived, since a report could forge one."""
        self.fingerprint = report.fingerprint or self.fingerprint
        self.data, self.plan = report.data or self.data, report.plan or self.plan
        self.warnings = (self.warnings if report.warnings is None else report.warnings) or None
        self.checks = (self.checks or {}) | report.checks or None
        if report.progress:
            counts = report.progress if report.progress.total_steps else self.progress or report.progress
            self.progress = counts.model_copy(update={"activity": report.progress.activity})
        if report.next:
            paths = {name: f"{directory}/{self.fingerprint}/{name}" for name in report.files}
            self.adapter_path, self.model_path = paths.get("adapter"), paths.get("model")
            self.report_path = paths.get("report.html")
            self.selected_step, self.finished_step = report.selected_step, report.finished_step
            self.answers_path, self.predictions_path = paths.get("answers.jsonl"), paths.get("predictions.jsonl")
            self.set_scores(report.scores)
            self.work.scoring_gpus = self.work.scoring_gpus if report.scoring_gpus is None else report.scoring_gpus

    def set_scores(self, scores: Scores | None) -> None:
        self.scores, self.headline = scores, headline(scores) if scores else None
        self.accuracy = scores.tuned.accuracy if scores else None

    def verdict(self, evaluation: Evaluation) -> tuple[RunState, str | None, str]:
        """The state, reason and message of a run that has nothing left to do."""
        if breaches := evaluation.breaches(self.scores):
            return "Failed", "GateFailed", f"The gate failed: {'; '.join(breaches)}. The run's files are kept."
        if self.checks:
            return "Succeeded", None, "The checks have run."
        if self.predictions_path and (data := self.data):
            return "Succeeded", None, f"Answered {data.rows - data.skipped_rows} of {data.rows} rows."
        scored = headline_sentence(self.scores) if self.scores else _UNSCORED
        reason = "FinishedEarly" if self.finished_step else None
        return "Succeeded", reason, " ".join([*self._how_training_ended(), scored])

    def _how_training_ended(self) -> Iterator[str]:
        step, total = (self.progress.step, self.progress.total_steps) if self.progress else (0, 0)
        better = "reward no longer rose" if self._has_rewards else "loss no longer fell"
        if self.finished_step:
            yield f"Finished on request at step {self.finished_step} of {total}. Unset spec.finish to train the rest."
        elif 0 < step < total:
            yield f"Stopped early at step {step} of {total}, as the held-out {better}."
        if self.selected_step:
            yield f"The result is from step {self.selected_step}, which had the {self.best_measure}."

    @property
    def best_measure(self) -> str:
        """What `selected_step` was chosen for."""
        return "highest held-out reward" if self._has_rewards else "lowest held-out loss"

    @property
    def _has_rewards(self) -> bool:
        return bool(self.progress and self.progress.has_rewards)
