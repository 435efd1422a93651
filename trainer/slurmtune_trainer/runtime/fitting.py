"""Makes a stage's last report fit a job's Comment, by leaving out what matters least. The run's files have it all."""

import json
from collections.abc import Iterator

from slurmtune_api.comment import REPORT_BYTES, packed
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.report import Report
from slurmtune_api.score_table import ScoreTable
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.runtime.reporter import SendMessage

# What the launcher, an earlier report of the job, or a job that recovers this one may add.
_ADDED_LATER: Message = {"v": 1, "final": True, "recovered": {"seconds": 1234567.8, "exitCode": 10}}
_SLACK_BYTES = 12  # the order of the fields changes how well they compress
_LONGEST_WARNING = 400


def fitting_sender(send: SendMessage, evaluation: Evaluation) -> SendMessage:
    earlier: Message = {}

    def send_fitted(message: Message) -> None:
        if "next" in (update := message.get("report", {})):
            message = message | {"report": fitted(update, earlier, evaluation)}
        earlier.update(message.get("report", {}))
        send(message)

    return send_fitted


def fitted(update: Message, earlier: Message, evaluation: Evaluation) -> Message:
    """`earlier` is what the job has reported before. The scores come back as a table."""
    for candidate in _ever_smaller(update, evaluation):
        text = json.dumps(_ADDED_LATER | earlier | candidate, separators=(",", ":"))
        if len(text) <= REPORT_BYTES or len(packed(text)) <= REPORT_BYTES - _SLACK_BYTES:
            break
    return candidate


def _ever_smaller(whole: Message, evaluation: Evaluation) -> Iterator[Message]:
    report, warnings = dict(whole), whole.get("warnings", [])
    scores = Report.model_validate(whole).scores
    report.pop("scores", None)
    tables = ScoreTable.ever_smaller(scores, evaluation) if scores else iter(())
    if scores:
        report["table"] = next(tables).wire()
    yield report
    if scores:
        report.pop("plan", None)  # status has it from before training
        yield report
    # The first warnings say more than the last scores do.
    yield from _with_fewer(report, warnings, at_least=2)
    for table in tables:
        report["table"] = table.wire()
        yield report
    for curve in ("holdoutCurve", "holdoutRewardCurve", "curve", "rewardCurve"):
        report["progress"] = {key: value for key, value in report.get("progress", {}).items() if key != curve}
        yield report
    yield from _with_fewer(report, warnings[:2], at_least=0, total=len(warnings))
    for field in ("data", "plan"):
        report.pop(field, None)
        yield report


def _with_fewer(report: Message, warnings: list[str], at_least: int, total: int = 0) -> Iterator[Message]:
    for count in range(len(warnings), min(at_least, len(warnings)) - 1, -1) if warnings else ():
        kept = [text if len(text) <= _LONGEST_WARNING else f"{text[:_LONGEST_WARNING]}..." for text in warnings[:count]]
        left = (total or len(warnings)) - count
        report["warnings"] = kept + ([f"The log has {left} more."] if left else [])
        yield report
