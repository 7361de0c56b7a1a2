"""Ids, and hints for misspelt names."""

import re
from collections.abc import Container, Iterable

from aioflow.exceptions import DagDefinitionError

MAX_ID_LENGTH = 250

_ID = re.compile(r"\.*[\w-][\w.-]*")
_GROUP_ID = re.compile(r"[\w-]+")


def check_id(kind: str, value: object) -> str:
    """Give back a `dag_id`, `task_id` or `group_id` that is safe in paths and addresses."""
    if not isinstance(value, str):
        raise DagDefinitionError(f"A {kind} must be text, but this one is {value!r}. Pass {kind}='a_name'.")
    if len(value) > MAX_ID_LENGTH:
        raise DagDefinitionError(
            f"The {kind} {value[:40]!r}... has {len(value)} characters, and the limit is {MAX_ID_LENGTH}. Shorten it."
        )
    is_group = kind == "group_id"
    if not (_GROUP_ID if is_group else _ID).fullmatch(value):
        allowed = "letters, digits, '-' and '_'" + ("" if is_group else ", with or without dots")
        raise DagDefinitionError(f"{value!r} cannot be a {kind}. Use {allowed}.")
    return value


def split_number(name: str) -> tuple[str, int]:
    """`load__2` as its stem and its number. A name without a number has 0."""
    stem, _, number = name.rpartition("__")
    return (stem, int(number)) if stem and number.isdecimal() else (name, 0)


def iteration_id(task_id: str, index: int) -> str:
    """What one iteration of a task in a loop is stored and shown as. No declared id can hold the `@`."""
    return f"{task_id}@{index}"


def split_iteration(stored_id: str) -> tuple[str, int]:
    """`load@2` as the declared id and the iteration. Any other id has 0."""
    task_id, _, index = stored_id.partition("@")
    return (task_id, int(index)) if index.isdecimal() and len(index) < 10 else (stored_id, 0)


def undo_id(task_id: str, map_index: int, number: int = 1) -> str:
    """`charge:undo`, or `charge:7:undo` for a mapped instance. One that ran on two items also has `undo2`."""
    return f"{task_id}{f':{map_index}' * (map_index >= 0)}:undo{number if number > 1 else ''}"


def is_undo(stored_id: str) -> bool:
    return stored_id.rstrip("0123456789").endswith(":undo")


def is_named(stored_id: str, task_ids: Container[str]) -> bool:
    """The declared id of a task in a loop names all its iterations."""
    return stored_id in task_ids or split_iteration(stored_id)[0] in task_ids


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that a misspelt word most likely means."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    return next((by_lower_case[near] for near in get_close_matches(str(word).lower(), by_lower_case, n=1)), None)


def hint(word: object, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest choice. It is empty if none is near."""
    return "" if (near := nearest(word, choices)) is None else f" Did you mean {near!r}?"


def name_tasks(task_ids: list[str]) -> str:
    first, *others = task_ids
    return f"Task {first!r} and {len(others)} more" if others else f"Task {first!r}"


def scheduled_run_id(date: str, schedule: str) -> str:
    return f"scheduled__{date}__{schedule}"


def triggered_run_id(stem: str, schedule: str) -> str:
    return f"triggered__{stem}__for__{schedule}" if schedule else f"triggered__{stem}"


def caller_id(task_id: str, map_index: int) -> str:
    """How the ids of an instance's steps begin. No declared id can hold the colon."""
    return task_id if map_index < 0 else f"{task_id}:{map_index}"


def split_caller(caller: str) -> tuple[str, int]:
    task_id, _, index = caller.rpartition(":")
    return (task_id, int(index)) if task_id and index.isdecimal() else (caller, -1)


def step_id(caller: str, name: str, number: int) -> str:
    return f"{caller}:{name}.{number}"


def split_step(stored_id: str) -> tuple[str, str, int]:
    """`agent:ask.3` as its caller, its name and the number of the call. Any other id has the number 0."""
    caller, _, call = stored_id.rpartition(":")
    name, _, number = call.rpartition(".")
    return (caller, name, int(number)) if caller and name and number.isdecimal() else ("", stored_id, 0)


def root_of(stored_id: str) -> tuple[str, int]:
    """The id and the map index of the task of the graph that a step lies under."""
    task_id, _, rest = stored_id.partition(":")
    index = rest.partition(":")[0]
    return task_id, int(index) if index.isdecimal() else -1


def call_path(stored_id: str) -> list[tuple[int, str]]:
    """Sorts steps in the order of their calls, with nested ones after their caller."""
    task_id, *calls = stored_id.split(":")
    numbers = (call.rpartition(".")[2] for call in calls)
    return [(0, task_id), *((int(number) if number.isdecimal() else 0, "") for number in numbers)]
