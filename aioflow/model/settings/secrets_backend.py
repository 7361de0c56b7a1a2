"""The secrets back end that `[secrets] backend` names. It is asked before the environment and the store."""

import asyncio
import functools
import json
import logging
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any

from aioflow.exceptions import AirflowException
from aioflow.model import providers
from aioflow.model.host import current_host, on_host_loop, on_loop
from aioflow.model.settings.configuration import AirflowConfigException, conf
from aioflow.secrets import masking

KEPT_SECONDS = 30
"""How long code on a loop reuses an answer."""

Read = Callable[[Any, str], str | None]
Question = tuple[str, str, Read, str]
Answer = str | AirflowException | None

_log = logging.getLogger("aioflow.providers")
_fetched: ContextVar[dict[Question, Answer] | None] = ContextVar("aioflow_fetched_secrets", default=None)
# A back end may use a hook, which asks for a connection in its turn.
_asking: ContextVar[bool] = ContextVar("aioflow_asking_backend", default=False)


def from_backend(read: Read, name: str) -> str | None:
    """What `read` gets from the back end under that name. None if there is no back end."""
    if (question := _question(read, name)) is None:
        return None
    if not on_loop():
        return _ask(*question)
    answers = _fetched.get() or {}
    if question not in answers:
        return _recent(_period(), *question)
    if isinstance(answer := answers[question], AirflowException):
        raise answer
    return answer


def is_set() -> bool:
    """Cheap enough to ask before every try."""
    return _is_set(int(monotonic()))


def keep_answers() -> None:
    """Begin a try or a check, which holds on to what `fetch` gets however long it runs."""
    _fetched.set({})


async def fetch(read: Read, name: str) -> None:
    """Ask in a thread, so that `from_backend` need not block the loop. An error waits until the answer is used."""
    answers = _fetched.get()
    if not is_set() or not on_loop() or (question := _question(read, name)) is None:
        return
    answer: Answer
    try:
        answer = await asyncio.to_thread(_recent, _period(), *question)
    except AirflowException as error:
        if answers is None:
            raise
        answer = error
    if answers is not None:
        answers[question] = answer


def _question(read: Read, name: str) -> Question | None:
    if not (path := _path()) or _asking.get():
        return None
    return path, conf.get("secrets", "backend_kwargs", ""), read, name


def _path() -> str:
    return str(conf.get("secrets", "backend", "")).strip()


def _period() -> int:
    return int(monotonic() // KEPT_SECONDS)


@functools.lru_cache(maxsize=1)
def _is_set(second: int) -> bool:
    try:
        return bool(_path())
    except AirflowConfigException:
        # An unreadable airflow.cfg must not fail tasks that look nothing up.
        return False


def why_unusable(path: str) -> str | None:
    try:
        providers.import_object(path)
    except ImportError as error:
        return f"{path} cannot be imported ({error}). Install its provider, as docs/guides/providers.md describes."
    return None


def _ask(path: str, arguments: str, read: Read, name: str) -> str | None:
    token = _asking.set(True)
    try:
        backend = _backend(path, arguments)
        return None if backend is None else read(backend, name)
    except AirflowConfigException:
        raise
    except Exception as error:
        # To go on would give the task a default, or another system's credentials.
        raise AirflowException(f"The secrets back end {path} could not be asked for {name!r}: {error}") from error
    finally:
        _asking.reset(token)


@functools.lru_cache(maxsize=4096)
def _recent(period: int, *question: Any) -> str | None:
    if current_host() is not None and on_host_loop() and why_unusable(question[0]) is None:
        _log.warning(
            "The engine waits while the secrets back end is asked for %r. "
            "In async code, use `await Variable.aget(key)` or `await BaseHook.aget_connection(conn_id)`.",
            question[-1],
        )
    return _ask(*question)


@functools.lru_cache(maxsize=4)
def _backend(path: str, arguments: str) -> Any:
    if (reason := why_unusable(path)) is not None:
        _log.warning("[secrets] backend has no effect. %s", reason)
        return None
    try:
        given = dict(json.loads(arguments.strip() or "{}"))
    except (TypeError, ValueError):
        # The text may hold a token.
        raise AirflowConfigException(
            '[secrets] backend_kwargs is not a JSON object. Write it like {"name": "value"}.'
        ) from None
    masking.register_fields(given)
    return providers.import_object(path)(**given)
