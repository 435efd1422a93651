"""When a result mail is due. It enters the same status as the ending itself, so no crash loses or repeats it."""

import re
from datetime import datetime

from slurmtune_api.kinds import Workload
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.status import ResultMail, WorkloadStatus
from slurmtune_operator.run.site import Site
from slurmtune_operator.run.workloads import behavior_of

_KEPT_MAILS = 5


def has_ended(status: WorkloadStatus) -> bool:
    """Whether nothing more happens without an edit or a rerun. A suspended run has only paused."""
    is_over = status.work.next == "done" or status.work.setbacks.fatal is not None
    return is_over and not any(job.open for job in status.jobs)


def is_unsent(mail: ResultMail) -> bool:
    return mail.state in ("Waiting", "Sending")


def result_address(run: Workload, site: Site) -> str | None:
    mail = run.spec.scheduling.mail or site.profile.scheduling.mail
    return mail.user if mail and "RESULT" in mail.events else None


def with_mail_due(
    run: Workload, profile: SlurmProfile | None, status: WorkloadStatus, was_under_way: bool, now: datetime
) -> WorkloadStatus:
    """`status` is about to be stored. What had ended before gets no mail, whatever is edited or upgraded."""
    has_just_ended = has_ended(status) and (was_under_way or status.work.mail_undecided)
    if not (has_just_ended or status.work.mail_undecided) or run.metadata.deletion_timestamp:
        return status
    status = status.model_copy(deep=True)
    status.work.mail_undecided = None
    if not has_just_ended:
        return status
    site = Site.of(run, profile)
    if run.unreadable or (profile and profile.unreadable) or not isinstance(site, Site):
        status.work.mail_undecided = True
    elif (address := result_address(run, site)) and (result := _result(run, status)):
        mails = status.mails or []
        sequence, time = mails[-1].sequence + 1 if mails else 1, now.replace(microsecond=0)
        mails.append(ResultMail(sequence=sequence, result=result, user=address, profile=run.spec.profile, time=time))
        status.mails = [*filter(is_unsent, mails[:-_KEPT_MAILS]), *mails[-_KEPT_MAILS:]]
    return status


def _result(run: Workload, status: WorkloadStatus) -> str | None:
    """None for an endpoint that has gone idle."""
    fatal = status.work.setbacks.fatal
    if status.work.next == "done" or not fatal:
        state, reason, _ = behavior_of(run).headline_when_done(status)
    else:
        state, reason = "Failed", fatal.reason
    words = [state, re.sub("[^A-Za-z]", "", reason or "")]
    return "-".join(filter(None, words)) if state in ("Succeeded", "Failed") else None
