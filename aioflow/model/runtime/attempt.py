"""One attempt at a task, from rendering to its outcome. Every runner runs this same code."""

import traceback
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from aioflow.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
)
from aioflow.model.assets import asset_events
from aioflow.model.assets.inlet_events import load_inlets
from aioflow.model.host import check_awaited, on_loop, running
from aioflow.model.limits.limit import RetryAfter
from aioflow.model.runtime import xcoms
from aioflow.model.runtime.effects import NO_EFFECTS, Effects, RetryRequest
from aioflow.model.runtime.invoke import call
from aioflow.model.runtime.pending import WouldBlock, without_blocking
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.task_log import finish_line
from aioflow.model.runtime.waits import DEFERRAL, AnnouncedPark, Park, Wait
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.settings import secrets_backend
from aioflow.model.settings.connection import fetch_connections
from aioflow.model.support.tracebacks import format_error, summarise
from aioflow.model.values import codec

T = TypeVar("T")
_SUSPENDS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR


@dataclass(slots=True)
class Outcome:
    """How an attempt ended. Apart from `exception`, it can cross to another process."""

    state: str
    """success, skipped, failed or parked."""
    xcom: dict[str, str]
    effects: Effects = NO_EFFECTS
    shown: dict[str, Any] | None = None
    traceback: str = ""
    error: str = ""
    retryable: bool = True
    wait: Wait | None = None
    exception: BaseException | None = None


async def run_attempt(ti: TaskInstance) -> Outcome:
    """Run the task, and let nothing that it raises escape. Off the loop this never suspends: use `drive`."""
    running.set(ti)
    is_on_loop = on_loop() is not None
    try:
        if ti.task.inlets:
            await call(ti, load_inlets, ti)
        declared, ti.preparing = ti.task, True
        if is_on_loop and secrets_backend.is_set():
            secrets_backend.keep_answers()
            task = await without_blocking(ti.host, declared.prepare, ti)
            await fetch_connections(task)
        else:
            # `without_blocking`, less the cost of a coroutine.
            try:
                task = declared.prepare(ti)
            except WouldBlock:
                task = await ti.host.to_thread(declared.prepare, ti)
        ti.task, ti.preparing = task, False
        context = ti.context
        hooked = task.has_hooks
        if hooked and ti.wait is None:
            await call(ti, task.pre_execute, context)
            await run_callbacks(ti, task.callbacks_for("execute"), context)
        try:
            if ti.wait is not None and ti.wait.data.startswith(DEFERRAL):
                from aioflow.model.runtime.triggers import resume

                result = await resume(ti, ti.wait)
            elif task.start_from_trigger and task.start_trigger_args is not None and ti.wait is None:
                raise task.start_trigger_args.deferral(ti)
            else:
                result = task.execute(context)
            if type(result) is CoroutineType:
                result = await result if is_on_loop else ti.host.block_on(result)
            if ti.leaving is not None:
                # Its code has swallowed the park, as a gather with return_exceptions does.
                raise ti.leaving
            if task.outlets and isinstance(result, GeneratorType | AsyncGeneratorType):
                result = await call(ti, asset_events.take_metadata, ti, result)
        except (AnnouncedPark, BaseExceptionGroup) as raised:
            if (park := AnnouncedPark.within(raised)) is None:
                raise
            await call(ti, park.announce, ti)
            raise park from None
        except SystemExit as stop:
            if stop.code or not task.dag.dialect.exit_zero_succeeds:
                raise
            result = None
        if ti.calls:
            check_awaited(ti.calls)
        if result is not None or task.feeds_mapping:
            try:
                _store_result(ti, result, is_on_loop)
            except codec.TooLargeToHurry:
                await call(ti, _store_result, ti, result, False)
        if hooked:
            await call(ti, task.post_execute, context, result)
        if task.outlets:
            asset_events.note_updates(ti)
        outcome, ti.completed = Outcome("success", ti.pushed), True
    except BaseException as error:
        outcome, ti.preparing = outcome_of(ti, error), False
        if outcome.state == "failed":
            _drop_locals(error)
    if ti.finishers:
        await run_callbacks(ti, ti.finishers)
    if ti.task.map_index_template:
        ti.task.name_map_index(ti)
    if ti.unfinished_line:
        finish_line(ti)
    outcome.effects, outcome.shown = ti.effects, ti.shown
    return outcome


def outcome_of(ti: TaskInstance, error: BaseException) -> Outcome:
    if isinstance(ti.stopping, Park):
        # It was told to leave memory. What it raised on the way out is no failure.
        error = ti.stopping
    if isinstance(error, Park):
        return Outcome("parked", ti.pushed, wait=error.wait)
    if isinstance(error, AirflowSkipException):
        ti.log.info("Skipped: %s", error)
        return Outcome("skipped", ti.pushed)
    if ti.stopping is not None:
        # The cancellation that arrived here says less than its cause does.
        error = ti.stopping.with_traceback(error.__traceback__)
    if isinstance(error, RetryAfter):
        if error.limit is None or any(limit.name == error.limit for limit in ti.task.limits):
            ti.log.info("%s", error)
            ti.add_effects(retry=RetryRequest(error.delay, reschedule=True, rests=error.limit))
            return Outcome("failed", ti.pushed, ti.effects, ti.shown, error=summarise(error), exception=error)
        error = AirflowFailException(
            f"RetryAfter names the limit {error.limit!r}, which the task does not have. Add it to the task's limits."
        ).with_traceback(error.__traceback__)
    report = format_error(error)
    ti.host.write_log(ti, report)
    try:
        retryable = not isinstance(error, AirflowFailException | AirflowSensorTimeout) and (ti.task.should_retry(error))
        if retryable and ti.task.retry_policy is not None:
            from aioflow.model.retry_policy import follow_policy

            retryable = follow_policy(ti.task.retry_policy, ti, error)
    except Exception as broken:
        ti.host.write_log(ti, format_error(broken))
        retryable = False
    return Outcome("failed", ti.pushed, ti.effects, ti.shown, report, summarise(error), retryable, exception=error)


def _drop_locals(error: BaseException) -> None:
    """The error lives on for callbacks. Through its frames it would keep open a connection that blocks the retry."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (link := pending.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            pending += (link.__cause__, link.__context__)
            for frame, _ in traceback.walk_tb(link.__traceback__):
                # Clearing would close a coroutine that is only suspended, and is refused for a running function.
                if not frame.f_code.co_flags & _SUSPENDS:
                    with suppress(RuntimeError):
                        frame.clear()


async def run_callbacks(ti: TaskInstance, callbacks: Sequence[Callable[..., Any]], *args: Any) -> None:
    """One that raises is logged. It changes no state and does not stop the next."""
    for callback in callbacks:
        try:
            await call(ti, callback, *args)
        except (Exception, SystemExit) as error:
            name = getattr(callback, "__name__", repr(callback))
            ti.log.error("The callback %s raised:\n%s", name, format_error(error))


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `run_attempt` or `call` in a thread that has no loop, so that task code may start its own."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("A coroutine that must not suspend off the loop did so.")


def _store_result(ti: TaskInstance, result: Any, hurried: bool) -> None:
    task = ti.task
    if task.feeds_mapping:
        _check_mappable(task.task_id, result if task.do_xcom_push else None)
    if result is not None and task.do_xcom_push:
        if task.multiple_outputs:
            _check_outputs(task.task_id, result)
            xcoms.push_outputs(ti, result, hurried)
        else:
            ti.pushed[RETURN_VALUE] = xcoms.encode(ti, RETURN_VALUE, result, hurried)


def _check_outputs(task_id: str, result: Any) -> None:
    if not isinstance(result, Mapping):
        raise AirflowException(
            f"Task {task_id!r} has multiple_outputs but returned {type(result).__name__}. "
            "Return a dict, or set multiple_outputs=False."
        )
    for key in result:
        if not isinstance(key, str):
            raise AirflowException(
                f"Task {task_id!r} has multiple_outputs, so its keys must be text, but one is {key!r}. "
                "Use text keys, or set multiple_outputs=False."
            )


def _check_mappable(task_id: str, result: Any) -> None:
    if isinstance(result, str | bytes) or not isinstance(result, Sequence | Mapping):
        raise AirflowException(
            f"Another task expands over the result of {task_id!r}, which is {type(result).__name__}. "
            "Return a list or a dict."
        )
