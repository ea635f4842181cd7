"""Decides whether an ended attempt finishes its job, is retried, or sets the slide aside."""

import signal
from dataclasses import dataclass, replace

from integration.server.config import ServerSettings
from integration.server.queue.records import AttemptResult, Job, JobState, build_empty_result
from integration.server.workers.pool import EndedAttempt

_MAX_CRASHES = 2
# SIGKILL may be unrelated to the slide's memory use, so its attempt limit is higher.
_MAX_KILLS = 5
_BACKOFF_FACTOR = 4
_SET_ASIDE_HINT = "It is tried again when it changes or is submitted by hand"


@dataclass(frozen=True)
class RetryDecision:
    """Requeue `job` after `delay_s`."""

    job: Job
    delay_s: float = 0


@dataclass(frozen=True)
class FinalDecision:
    """Finish `job` in `state`."""

    job: Job
    state: JobState
    outcome: AttemptResult


def apply_retry_policy(
    ended_attempt: EndedAttempt, settings: ServerSettings
) -> RetryDecision | FinalDecision:
    """Return the decision for `ended_attempt`. Errors are retried with exponential backoff."""
    running_job, outcome = ended_attempt.running_job, ended_attempt.outcome
    job, spec = running_job.task.job, running_job.task.order
    if outcome and outcome.result.status != "failed":
        is_removal = spec.action == "remove" and outcome.hold == "removed"
        return FinalDecision(job, "removed" if is_removal else outcome.result.status, outcome)
    if running_job.stop_reason in ("cancelled", "shutdown", "worker killed"):
        return RetryDecision(job)  # the queue does not requeue a cancelled job
    if outcome is None or running_job.stop_reason:
        reason, crash_limit = _classify_crash(ended_attempt, settings)
        if running_job.revision is not None:
            job = replace(job, crashes=job.crashes + 1, reason=reason)
            if job.crashes < crash_limit:
                return RetryDecision(job, min(settings.retry_s, 1))
            result = build_empty_result(job, spec.model, "failed", f"Set aside: {reason}. {_SET_ASIDE_HINT}")
            return FinalDecision(job, "failed", AttemptResult(result, running_job.revision, "set aside"))
        outcome = AttemptResult(build_empty_result(job, spec.model, "failed", f"Before it began, {reason}"))
    job = replace(job, attempts=job.attempts + 1, reason=outcome.result.reason)
    if job.attempts < settings.attempts and not outcome.is_final and not outcome.hold:
        return RetryDecision(job, settings.retry_s * _BACKOFF_FACTOR ** (job.attempts - 1))
    return FinalDecision(job, "failed", outcome)


def _classify_crash(ended_attempt: EndedAttempt, settings: ServerSettings) -> tuple[str, int]:
    """Return the cause of a crash or timeout, and the crash count at which the slide is set aside."""
    if ended_attempt.running_job.stop_reason and ended_attempt.running_job.revision is None:
        return "its worker did not reach the slide in time", _MAX_CRASHES
    if ended_attempt.running_job.stop_reason:
        return f"the job ran past the time limit of {settings.time_limit_min:g} min", _MAX_CRASHES
    signal_names = {-signal_number.value: signal_number.name for signal_number in signal.Signals}
    cause = signal_names.get(ended_attempt.exit_code, f"exit status {ended_attempt.exit_code}")
    if cause == "SIGKILL":
        return "its worker was killed (SIGKILL), as happens when memory runs out", _MAX_KILLS
    return f"its worker crashed ({cause})", _MAX_CRASHES
