"""Whether a failed try is followed by another, and when."""

from aioflow.core.records import Task

LONGEST_BACKOFF = 24 * 3600.0
# A task that takes the whole process down with it would otherwise do so for ever.
MAX_INTERRUPTS = 5


def retry_delay(task: Task) -> float | None:
    """Seconds until the next try, or None if the retries are used up."""
    operator = task.node.operator
    used = task.try_number - task.noted("free_tries", 0)
    if used > operator.retries:
        return None
    if (chosen := task.noted("retry_delay")) is not None:
        return float(chosen)
    delay: float = operator.retry_delay.total_seconds()
    backoff = operator.retry_exponential_backoff
    if not backoff:
        return delay
    factor = 2.0 if backoff is True else float(backoff)
    cap = LONGEST_BACKOFF if operator.max_retry_delay is None else operator.max_retry_delay.total_seconds()
    try:
        return min(delay * factor ** min(used - 1, 64), cap)
    except OverflowError:
        return cap if delay else 0.0


def reschedule(task: Task, now: float) -> float | None:
    """Seconds until a try that uses no retry, if a retry policy asked for one and its bounds leave room."""
    if (asked := task.noted("reschedule")) is None:
        return None
    delay, most, timeout = asked
    count, since = task.noted("reschedules") or (0, now)
    if (most is not None and count >= most) or (timeout is not None and now - since >= timeout):
        return None
    task.note(reschedules=[count + 1, since], free_tries=task.noted("free_tries", 0) + 1)
    return float(task.node.operator.retry_delay.total_seconds() if delay is None else delay)


def reruns_for_free(task: Task) -> bool:
    """Whether an attempt that a crash cut off runs again without using a retry."""
    operator = task.node.operator
    policy = operator.on_interrupt or operator.dag.dialect.on_interrupt
    return bool(policy == "rerun" and task.noted("interrupts", 0) < MAX_INTERRUPTS)
