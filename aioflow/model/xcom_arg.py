"""`XComArg`: a task's result, as a value that other tasks can be given before it exists."""

from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from aioflow.exceptions import AirflowException, AirflowFailException, DagDefinitionError
from aioflow.model.graph.edges import Node
from aioflow.model.graph.setup_teardown import TaskNode
from aioflow.model.host import RunData, is_async, shrunk_input
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.xcoms import LARGE_ARGUMENT, RETURN_VALUE, make_room, results_of
from aioflow.model.templates.rendering import nested_fields
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")
_UNSET: Any = object()
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Reference:
    """An argument that is filled in for each attempt, from XComs."""

    def sources(self) -> "Iterator[PlainXComArg[Any]]":
        raise NotImplementedError

    def resolve_for(self, ti: TaskInstance) -> Any:
        raise NotImplementedError

    def written_form(self) -> Any:
        """The value that represents it in a fingerprint."""
        return [(source.operator.task_id, source.key) for source in self.sources()]

    @property
    def is_untrusted(self) -> bool:
        return any(source.operator.xcom_from_outside for source in self.sources())


if TYPE_CHECKING:

    class _Step(Coroutine[Any, Any, R_co]):
        """Inside a running task, the call of a task gives a coroutine. Type checkers cannot tell the places apart."""

        def __await__(self) -> Generator[Any, None, R_co]: ...
        def send(self, value: Any, /) -> Any: ...
        def throw(self, *error: Any) -> Any: ...
        def close(self) -> None: ...

else:

    class _Step(Generic[R_co]):
        def __await__(self):
            raise AirflowFailException(
                "A task can be awaited as a step only inside a running `async def` task of a native DAG. "
                "In a test, run the DAG with dag.test(), or call the task's `.function`."
            )


class XComArg(Reference, TaskNode, _Step[R_co]):
    """A task's result, before it exists. Passing one to a task makes that task depend on the producer.

    Calling a `@task` gives one, and so does an operator's `.output`. It can be indexed by key, used in an f-string, or
    mapped over. `XComArg(operator, key)` makes one by hand.

    Results are stored as JSON, and nothing is unpickled. Tuples, sets, bytes, dates, times, durations, decimals, UUIDs,
    dataclasses, attrs classes, pandas DataFrames (with `pyarrow`) and objects with `serialize()` and
    `deserialize(data, version)` come back as they were, or as a dict where their class is not loaded. Pydantic models,
    numpy numbers and Enums of text or numbers reach tasks as plain data. Any other type fails the task.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "XComArg[Any]":
        return object.__new__(PlainXComArg if cls is XComArg else cls)

    def __init__(self, operator: "BaseOperator", key: str = RETURN_VALUE) -> None:
        self.operator = operator
        self.key = key

    @property
    def roots(self) -> "list[BaseOperator]":
        return [source.operator for source in self.sources()]

    leaves = roots

    def __getitem__(self, key: str) -> "XComArg[Any]":
        raise DagDefinitionError("The result of .map, .zip or .concat has no keys. Pick the key before, or in a task.")

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A task's result does not exist while the DAG is declared, so it cannot be looped over or unpacked. "
            "Use .expand() to run a task for each item, or multiple_outputs and result['key']."
        )

    def map(self, function: Callable[[Any], T]) -> "XComArg[Sequence[T]]":
        """Transform each item as the task that takes it starts. No task is added."""
        return _Mapped(self, function)

    def zip(self, *others: "XComArg[Any]", fillvalue: Any = _UNSET) -> "XComArg[Sequence[tuple[Any, ...]]]":
        """Pair items up, as far as the shortest input goes, or as far as the longest with `fillvalue`."""
        return _Zipped([self, *others], fillvalue)

    def concat(self, *others: "XComArg[Any]") -> "XComArg[Sequence[Any]]":
        """Its items, and then those of the others."""
        return _Joined([self, *others])

    def length(self, run: RunData) -> int | None:
        """How many items this offers to a mapping, or None if an input is absent."""
        raise NotImplementedError

    def item(self, run: RunData, index: int) -> Any:
        raise NotImplementedError

    def raw_item(self, run: RunData, index: int) -> Any:
        """The item before any `.map`, so that no user's code runs."""
        return self.item(run, index)

    def resolve(self, context: Any) -> Any:
        return self.resolve_for(context["ti"])


def is_return_value(value: object) -> bool:
    return isinstance(value, PlainXComArg) and value.key == RETURN_VALUE


class PlainXComArg(XComArg[R_co]):
    """One key of one task's XComs."""

    def __repr__(self) -> str:
        return f"XComArg({self.operator!r}" + (")" if self.key == RETURN_VALUE else f", {self.key!r})")

    def __str__(self) -> str:
        """A template, so that the result can stand in an f-string. `text_edges.py` recognises it."""
        return f"{{{{ task_instance.xcom_pull(task_ids={self.operator.task_id!r}, key={self.key!r}) }}}}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlainXComArg) and self.operator is other.operator and self.key == other.key

    def __hash__(self) -> int:
        return hash((self.operator, self.key))

    def __getitem__(self, key: str) -> XComArg[Any]:
        if not isinstance(key, str):
            raise DagDefinitionError(
                f"[{key!r}] on the result of {self.operator.task_id!r} must name an XCom key, which is text. "
                "Return a dict with multiple_outputs=True, or pass the whole result."
            )
        return PlainXComArg(self.operator, key)

    def sources(self) -> "Iterator[PlainXComArg[Any]]":
        yield self

    def length(self, run: RunData) -> int | None:
        return run.input_length(self.operator.task_id, self.key)

    def item(self, run: RunData, index: int) -> Any:
        return run.input_item(self.operator.task_id, self.key, index)

    def resolve_for(self, ti: TaskInstance) -> Any:
        producer = self.operator
        index = -1
        if producer.expansion is not None or producer.loop_group is not None:
            task = ti.task
            if producer.expansion not in (None, task.expansion) or producer.loop_group not in (None, task.loop_group):
                self._check_was_made(ti, -1)
                texts = ti.run.mapped_xcoms(producer.task_id, self.key)
                if self.is_untrusted:
                    ti.note_untrusted(*texts)
                if not task.dag.dialect.mapped_results_are_lazy and (size := sum(map(len, texts))) > LARGE_ARGUMENT:
                    make_room(ti, size)
                if texts or not task.dag.dialect.no_mapped_results_are_none:
                    return results_of(texts, task.dag.dialect)
            elif producer.expansion is not None:
                index = ti.map_index
        text = ti.run.xcom(producer.task_id, self.key, index)
        if text is not None:
            if producer.xcom_from_outside:
                ti.note_untrusted(text)
            if len(text) > LARGE_ARGUMENT:
                make_room(ti, len(text))
            return codec.decode(text)
        self._check_was_made(ti, index)
        if self.key == RETURN_VALUE or producer.multiple_outputs:
            return None
        raise AirflowException(
            f"Task {producer.task_id!r} pushed no XCom with the key {self.key!r}. "
            "To pick keys from the dict that it returns, give it multiple_outputs=True."
        )

    def _check_was_made(self, ti: TaskInstance, index: int) -> None:
        task_id = self.operator.task_id
        if ti.task.dag.dialect.holds_changed_runs and ti.run.lacks_result(task_id, self.key, index):
            raise AirflowFailException(
                f"This run never got the result {self.key!r} of {task_id!r}, which a deploy made {ti.task_id!r} need. "
                f"Clear {task_id!r} with its downstream so that it runs, or mark {ti.task_id!r}."
            )


class _Derived(XComArg[Sequence[Any]]):
    """Items computed from other results, one at a time for a mapping, or all at once for a plain argument."""

    def __init__(self, inputs: Sequence[XComArg[Any]]) -> None:
        for given in inputs:
            if not isinstance(given, XComArg):
                raise DagDefinitionError(f".zip and .concat take the results of tasks, but got {given!r}.")
        self.inputs = inputs

    def sources(self) -> Iterator[PlainXComArg[Any]]:
        for given in self.inputs:
            yield from given.sources()

    def combined_length(self, lengths: list[int]) -> int:
        raise NotImplementedError

    def combine(self, index: int, lengths: list[int], read: Callable[[int, int], Any]) -> Any:
        """Build one item. `read(n, i)` gives item `i` of input `n`."""
        raise NotImplementedError

    def length(self, run: RunData) -> int | None:
        lengths = [length for given in self.inputs if (length := given.length(run)) is not None]
        return self.combined_length(lengths) if len(lengths) == len(self.inputs) else None

    def item(self, run: RunData, index: int) -> Any:
        return self.combine(index, self._lengths(run, index), lambda number, at: self.inputs[number].item(run, at))

    def raw_item(self, run: RunData, index: int) -> Any:
        return self.combine(index, self._lengths(run, index), lambda number, at: self.inputs[number].raw_item(run, at))

    def _lengths(self, run: RunData, index: int) -> list[int]:
        lengths = [given.length(run) or 0 for given in self.inputs]
        if index >= self.combined_length(lengths):
            raise shrunk_input()
        return lengths

    def resolve_for(self, ti: TaskInstance) -> list[Any]:
        values = [_items(given.resolve_for(ti)) for given in self.inputs]
        lengths = [len(value) for value in values]
        indexes = range(self.combined_length(lengths))
        return [self.combine(index, lengths, lambda number, at: values[number][at]) for index in indexes]


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return value
    raise AirflowException(f".map, .zip and .concat need a list or a dict, but a task gave {type(value).__name__}.")


class _Mapped(_Derived):
    def __init__(self, source: XComArg[Any], function: Callable[[Any], Any]) -> None:
        if not callable(function) or is_async(function) or hasattr(function, "expand"):
            raise DagDefinitionError(
                f".map takes a plain def or lambda, but got {function!r}. To run a task for each item, use .expand()."
            )
        super().__init__([source])
        self.function = function

    def combined_length(self, lengths: list[int]) -> int:
        return lengths[0]

    def combine(self, index: int, lengths: list[int], read: Callable[[int, int], Any]) -> Any:
        return self.function(read(0, index))

    def raw_item(self, run: RunData, index: int) -> Any:
        return self.inputs[0].raw_item(run, index)


class _Zipped(_Derived):
    def __init__(self, inputs: Sequence[XComArg[Any]], fillvalue: Any) -> None:
        super().__init__(inputs)
        self.fillvalue = fillvalue

    def combined_length(self, lengths: list[int]) -> int:
        return min(lengths) if self.fillvalue is _UNSET else max(lengths)

    def combine(self, index: int, lengths: list[int], read: Callable[[int, int], Any]) -> Any:
        return tuple(read(number, index) if index < size else self.fillvalue for number, size in enumerate(lengths))


class _Joined(_Derived):
    def combined_length(self, lengths: list[int]) -> int:
        return sum(lengths)

    def combine(self, index: int, lengths: list[int], read: Callable[[int, int], Any]) -> Any:
        for number, size in enumerate(lengths):
            if index < size:
                return read(number, index)
            index -= size
        raise IndexError(index)


def references(value: Any) -> list[PlainXComArg[Any]]:
    """The results that a value holds, in its containers and in the `template_fields` of its objects."""
    found: list[PlainXComArg[Any]] = []
    seen: set[int] = set()
    stack = [value]
    while stack:
        value = stack.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (list, tuple, set, frozenset)):
            stack += value
        elif isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, Reference):
            found += value.sources()
        elif not isinstance(value, Node):
            stack += (getattr(value, field, None) for field in nested_fields(value))
    return found
