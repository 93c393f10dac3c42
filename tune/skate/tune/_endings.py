"""Why a trial ended. Where an option or a hook was the cause, the reason is its name. These values are stored."""

FINISHED = "finished"
STOP = "stop"
STOP_ALL = "stop_all"
SCHEDULER = "scheduler"
MAX_T = "max_t"
FAILED = "failed"
TIMEOUT = "trial_timeout_s"
TIME_BUDGET = "time_budget_s"
FAIL_FAST = "fail_fast"
INTERRUPTED = "interrupted"

RESUMABLE = (TIME_BUDGET, FAIL_FAST, INTERRUPTED)
"""These end the experiment without judging its trials, which a restore therefore continues."""

IN_WORDS = {
    FINISHED: "finished",
    STOP: "met its stop condition",
    STOP_ALL: "was stopped with the experiment, by its stopper",
    SCHEDULER: "was stopped by the scheduler",
    MAX_T: "was stopped at the scheduler's max_t",
    TIME_BUDGET: "was cut short by time_budget_s",
    FAIL_FAST: "was cut short by another trial's failure",
    INTERRUPTED: "was interrupted",
}
"""What follows a trial's name in a log. Failures are logged with their errors instead."""


def is_notable(reason: str | None) -> bool:
    """Whether it says more than the trial's status does."""
    return reason not in (None, FINISHED, FAILED)
