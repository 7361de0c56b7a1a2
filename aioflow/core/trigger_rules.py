"""What each trigger rule makes of its upstream's states. A verdict comes as early as it can, and is final."""

from collections.abc import Callable

from aioflow.model.states import TaskState, TriggerRule

RUN = "run"
# Plain text rather than enum members: these are compared, bound and encoded for every task.
SUCCESS = TaskState.SUCCESS.value
FAILED = TaskState.FAILED.value
UPSTREAM_FAILED = TaskState.UPSTREAM_FAILED.value
SKIPPED = TaskState.SKIPPED.value

# Takes how many upstream instances are unfinished, successful, failed, upstream_failed and skipped.
# Gives RUN, a final state, or None to go on waiting. Only whether a count is zero may matter.
Rule = Callable[[int, int, int, int, int], str | None]


def all_success(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if failed or blocked:
        return UPSTREAM_FAILED
    if skipped:
        return SKIPPED
    return None if pending else RUN


def all_failed(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if success or skipped:
        return SKIPPED
    return None if pending else RUN


def all_done(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    return None if pending else RUN


def all_done_min_one_success(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if skipped:
        return SKIPPED
    if pending:
        return None
    return RUN if success else UPSTREAM_FAILED


def all_skipped(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if success or failed or blocked:
        return SKIPPED
    return None if pending else RUN


def one_success(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if success:
        return RUN
    if pending:
        return None
    return UPSTREAM_FAILED if failed or blocked else SKIPPED


def one_failed(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if failed or blocked:
        return RUN
    return None if pending else SKIPPED


def one_done(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if success or failed:
        return RUN
    return None if pending else SKIPPED


def none_failed(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if failed or blocked:
        return UPSTREAM_FAILED
    return None if pending else RUN


def none_failed_min_one_success(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if failed or blocked:
        return UPSTREAM_FAILED
    if pending:
        return None
    return RUN if success else SKIPPED


def none_skipped(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    if skipped:
        return SKIPPED
    return None if pending else RUN


def always(pending: int, success: int, failed: int, blocked: int, skipped: int) -> str | None:
    return RUN


RULES: dict[TriggerRule, Rule] = {
    TriggerRule.ALL_SUCCESS: all_success,
    TriggerRule.ALL_FAILED: all_failed,
    TriggerRule.ALL_DONE: all_done,
    TriggerRule.ALL_DONE_MIN_ONE_SUCCESS: all_done_min_one_success,
    # Its setups are judged apart, once everything is done.
    TriggerRule.ALL_DONE_SETUP_SUCCESS: all_done,
    TriggerRule.ALL_SKIPPED: all_skipped,
    TriggerRule.ONE_SUCCESS: one_success,
    TriggerRule.ONE_FAILED: one_failed,
    TriggerRule.ONE_DONE: one_done,
    TriggerRule.NONE_FAILED: none_failed,
    TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS: none_failed_min_one_success,
    TriggerRule.NONE_SKIPPED: none_skipped,
    TriggerRule.ALWAYS: always,
}
