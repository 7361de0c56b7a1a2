"""XComs: pushing them, which stored values a pull means, and the results of a mapped task."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import AirflowException, UnstorableValue
from aioflow.model.host import on_loop, running
from aioflow.model.runtime.pending import Pending, WouldBlock, settle
from aioflow.model.support.names import split_iteration
from aioflow.model.values import codec
from aioflow.model.values.value_size import PIECE, TAG

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.dialect import Dialect
    from aioflow.model.runtime.task_instance import TaskInstance

RETURN_VALUE = "return_value"
# An argument of more characters than this is decoded off the loop, and only once there is room for it.
LARGE_ARGUMENT = 2**17
_NOT_GIVEN: Any = object()


class ArgumentRoom:
    """The engine's budget for large arguments: `host.service(ArgumentRoom)`."""

    make: "Callable[[TaskInstance, int], Coroutine[Any, Any, None]] | None" = None
    """It is `None` in a worker, since those are few."""


def leave_loop(size: int) -> None:
    """Before so much is decoded. Only while a task is prepared can that start again in a thread."""
    if size > LARGE_ARGUMENT and (ti := running.get()) is not None and ti.preparing and on_loop():
        raise WouldBlock("This argument is too large to decode on the loop.")


def make_room(ti: "TaskInstance", size: int) -> None:
    """For a result of which any number of tasks may each get a copy."""
    leave_loop(size)
    if ti.preparing and (make := ti.host.service(ArgumentRoom).make) is not None:
        ti.host.block_on(make(ti, size))


def argument(text: str, decode: Callable[[str], Any] = codec.decode) -> Any:
    """Decode what may become a task's argument."""
    leave_loop(len(text))
    return decode(text)


def encode(ti: "TaskInstance", key: str, value: Any, hurried: bool = False) -> str:
    dialect = ti.task.dag.dialect
    try:
        return codec.encode(
            value,
            dialect.xcom_as_in_airflow,
            plain_json=dialect.xcom_is_plain_json,
            note_classes=True,
            limit=codec.MAX_BYTES,
            binary=True,
            hurried=hurried,
        )
    except UnstorableValue as error:
        raise _of_task(error, ti, key) from None


def _of_task(error: UnstorableValue, ti: "TaskInstance", key: str) -> UnstorableValue:
    return UnstorableValue(f"XCom {key!r} of task {ti.task_id!r}: {error}")


def push(ti: "TaskInstance", key: str, text: str) -> None:
    ti.pushed[key] = text
    if ti.on_push is not None and key != RETURN_VALUE:
        ti.on_push(key, text)


def push_outputs(ti: "TaskInstance", outputs: Mapping[str, Any], hurried: bool) -> None:
    """Push each item, and then the whole, whose text is made of theirs. The store keeps what they share once."""
    texts, size = {}, 0
    for key, value in outputs.items():
        text = texts[key] = encode(ti, key, value, hurried)
        if (size := size + len(text)) > PIECE and hurried:
            raise codec.TooLargeToHurry
        push(ti, key, text)
    # Airflow 2 keeps a tuple only when it is a whole XCom.
    differs = ti.task.dag.dialect.xcom_is_plain_json and any(isinstance(value, tuple) for value in outputs.values())
    if differs or TAG in texts or any(type(key) is not str for key in texts):
        return push(ti, RETURN_VALUE, encode(ti, RETURN_VALUE, outputs, hurried))
    try:
        push(ti, RETURN_VALUE, codec.join_items(texts))
    except UnstorableValue as error:
        raise _of_task(error, ti, RETURN_VALUE) from None


def puller() -> "TaskInstance":
    """The running attempt, through which another task's record reads XComs."""
    ti = running.get()
    if ti is None:
        raise AirflowException("xcom_pull works only while a task or a callback runs.")
    return ti


def xcom_pull(
    ti: "TaskInstance",
    task_ids: str | Iterable[str] | None = None,
    dag_id: str | None = None,
    key: str | None = RETURN_VALUE,
    include_prior_dates: bool = False,
    *,
    map_indexes: int | Iterable[int] | None = _NOT_GIVEN,
    default: Any = None,
    run_id: str | None = None,
) -> Any:
    """Read what tasks pushed. Await the result in async code if it names another DAG, run or date.

    One id gives a value, several give a list in their order, and none gives the latest value of any task. A mapped task
    gives the list of its results, or within the same mapped group the one with this index. `map_indexes` chooses
    others. A task sees its own pushes at once, and other tasks see them when its try ends.
    """
    key = RETURN_VALUE if key is None else key
    if key in ("pipeline_inlets", "pipeline_outlets") and ti.task.dag.dialect.stores_lineage_in_xcom:
        raise AirflowException(f"aioflow stores no XCom {key!r}. Read the other task's `inlets` or `outlets` instead.")
    if task_ids is not None and not isinstance(task_ids, str):
        task_ids = list(task_ids)
    if isinstance(map_indexes, Iterable):
        map_indexes = list(map_indexes)
    if include_prior_dates or dag_id not in (None, ti.dag_id) or run_id not in (None, ti.run_id):
        where = {"dag_id": dag_id or ti.dag_id, "key": key, "include_prior_dates": include_prior_dates}
        where |= {"logical_date": ti.run.logical_date} if run_id is None else {"run_id": run_id}
        return settle(Pending(f"XCom {key!r}", ti.host, lambda: pull_stored(ti, task_ids, map_indexes, default, where)))
    if task_ids is None:
        text = ti.pushed.get(key)
        if text is None and ti.task.dag.dialect.bare_pull_reads_any_task:
            text = ti.run.latest_xcom(key, _silent_in_airflow(ti.task.dag))
            for other in ti.task.dag.task_dict.values() if text else ():
                if other.xcom_from_outside and text in _stored(ti, other.task_id, key, None):
                    ti.note_untrusted(text)
        return default if text is None else argument(text)
    if isinstance(task_ids, str) and not isinstance(map_indexes, list):
        texts = _texts(ti, task_ids, key, map_indexes)
        if not texts or texts[0] is None:
            return default
        if _reads_all(ti, task_ids, map_indexes) and not _is_unwrapped(ti, ti.dag_id, task_ids, map_indexes, texts):
            return _values(ti, texts, default)
        return argument(texts[0])
    names = [task_ids] if isinstance(task_ids, str) else task_ids
    return _values(ti, [text for name in names for text in _texts(ti, name, key, map_indexes)], default)


def _silent_in_airflow(dag: "DAG") -> tuple[str, ...]:
    """The tasks that have a result only in aioflow. In an Airflow file, a pull must name them to get it."""

    def is_silent(kind: type) -> bool:
        nearest = next(names for names in map(vars, kind.__mro__) if names.keys() & {"execute", "poke", "watch"})
        return "returns_nothing_in_airflow" in nearest

    tasks = dag.task_dict.items() if dag.dialect.xcom_as_in_airflow else ()
    return tuple(task_id for task_id, task in tasks if is_silent(task.operator_class))


def _reads_all(ti: "TaskInstance", task_id: str, indexes: Any) -> bool:
    """Whether a pull gets every instance of a mapped or looped task."""
    other = ti.task.dag.task_dict.get(task_id)
    if other is None:
        return False
    if other.loop_group not in (None, ti.task.loop_group):
        if indexes is not _NOT_GIVEN and indexes is not None:
            raise AirflowException(
                f"Task {task_id!r} is in a loop, so outside it map_indexes names no one instance. "
                f"Leave it out to get all results, or pull from one iteration, as in '{task_id}@1'."
            )
        return True
    if other.expansion is None:
        return False
    if indexes is _NOT_GIVEN:
        same_chain = other.expansion is ti.task.expansion and ti.task.dag.dialect.pull_follows_own_index
        return ti.map_index < 0 or not (task_id == ti.task_id or same_chain)
    return indexes is None


def _is_unwrapped(ti: "TaskInstance", dag_id: str, task_id: str, indexes: Any, texts: Sequence[str | None]) -> bool:
    """Whether all of a task's results are given as the only one. Those of a loop stay a list."""
    if len(texts) != 1 or indexes is None or not ti.task.dag.dialect.pull_unwraps_one_instance:
        return False
    other = ti.task.dag.task_dict.get(task_id) if dag_id == ti.dag_id else None
    return other is None or other.loop_group in (None, ti.task.loop_group)


def _texts(ti: "TaskInstance", task_id: str, key: str, indexes: Any) -> Sequence[str | None]:
    texts = _stored(ti, task_id, key, indexes)
    tasks = ti.task.dag.task_dict
    other = tasks.get(task_id) or tasks.get(split_iteration(str(task_id))[0])
    # The XComs of a task that the DAG no longer has count as untrusted.
    if (task_id != ti.task_id if other is None else other.xcom_from_outside) and any(texts):
        ti.note_untrusted(*texts)
    return texts


def _stored(ti: "TaskInstance", task_id: str, key: str, indexes: Any) -> Sequence[str | None]:
    if _reads_all(ti, task_id, indexes):
        return ti.run.mapped_xcoms(task_id, key)
    own = ti.pushed.get(key) if task_id == ti.task_id else None
    return [
        own if own and index == ti.map_index else ti.run.xcom(task_id, key, index)
        for index in _indexes(ti, ti.dag_id, task_id, indexes)
    ]


def _indexes(ti: "TaskInstance", dag_id: str, task_id: str, asked: Any) -> list[int]:
    if asked is not _NOT_GIVEN and asked is not None:
        return asked if isinstance(asked, list) else [asked]
    other = ti.task.dag.task_dict.get(task_id) if dag_id == ti.dag_id else None
    return [-1 if other is None or other.expansion is None else ti.map_index]


def _values(ti: "TaskInstance", texts: Sequence[str | None], default: Any) -> list[Any]:
    gaps = ti.task.dag.dialect.pull_keeps_gaps
    return [default if text is None else codec.decode(text) for text in texts if gaps or text is not None]


async def pull_stored(ti: "TaskInstance", task_ids: Any, indexes: Any, default: Any, where: dict[str, Any]) -> Any:
    if task_ids is None and not ti.task.dag.dialect.bare_pull_reads_any_task:
        task_ids = ti.task_id
    where = where | {"schedule": ti.run.schedule}
    dag_id, texts, as_list = where["dag_id"], [], isinstance(task_ids, list) or isinstance(indexes, list)
    for task_id in task_ids if isinstance(task_ids, list) else [task_ids]:
        whole = task_id and indexes in (_NOT_GIVEN, None)
        whole = whole and (dag_id != ti.dag_id or _reads_all(ti, task_id, indexes))
        chosen = [-1] if whole else _indexes(ti, dag_id, task_id, indexes)
        found = [await _stored_text(ti, task_id, index, where) for index in chosen]
        if whole and not found[0] and (mapped := await ti.host.request("mapped_xcoms", task_id=task_id, **where)):
            found, as_list = mapped, as_list or not _is_unwrapped(ti, dag_id, task_id, indexes, mapped)
        if any(found) and await ti.host.request("xcom_from_outside", dag_id=dag_id, task_id=task_id):
            ti.note_untrusted(*found)
        texts += found
    if as_list:
        return _values(ti, texts, default)
    return default if texts[0] is None else codec.decode(texts[0])


async def _stored_text(ti: "TaskInstance", task_id: str | None, index: int, where: dict[str, Any]) -> str | None:
    this_run = where["dag_id"] == ti.dag_id and where.get("run_id", ti.run_id) == ti.run_id
    own = this_run and task_id in (None, ti.task_id) and index == ti.map_index
    text = ti.pushed.get(where["key"]) if own else None
    return text or await ti.host.request("xcom", task_id=task_id, map_index=index, **where)


class MappedResults(Sequence[Any]):
    """The results of a mapped task, each decoded when it is read."""

    __slots__ = ("_texts",)

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        found = self._texts[index]
        return [codec.decode(text) for text in found] if isinstance(index, slice) else codec.decode(found)

    def __iter__(self) -> Any:
        return codec.decode_each(self._texts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | MappedResults) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def results_of(texts: list[str], dialect: "Dialect") -> Sequence[Any]:
    results = MappedResults(texts)
    return results if dialect.mapped_results_are_lazy else list(results)
