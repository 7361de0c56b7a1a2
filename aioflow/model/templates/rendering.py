"""Filling in a task's template fields. Jinja is loaded only for text that has its markers."""

import copy
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model.values import codec
from aioflow.secrets.masking import MASK, is_sensitive, mask

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator
    from aioflow.model.runtime.task_instance import TaskInstance

LONGEST_SHOWN_FIELD = 4096
_ABSENT = object()
_INERT = frozenset({type(None), bool, int, float, bytes})


class LiteralValue:
    def __init__(self, value: Any) -> None:
        self.value = value

    def resolve_for(self, ti: "TaskInstance") -> Any:
        return self.value

    def __repr__(self) -> str:
        return f"literal({self.value!r})"


class UntrustedValue(LiteralValue):
    """A literal value that holds untrusted input."""

    def resolve_for(self, ti: "TaskInstance") -> Any:
        ti.note_untrusted(repr(self.value))
        return self.value


def literal(value: Any) -> Any:
    """Keep a value in a template field from being rendered, or taken for the name of a file."""
    return LiteralValue(value)


class Rendering:
    """One pass over a task's fields. Containers and nested objects are rebuilt, so the declared task never changes."""

    field = ""
    names: Mapping[str, Any] | None = None
    """Further names for templates, which hide those of the context."""
    used_jinja = False
    _keys = ""
    """The way from the field to the value in hand, such as `.query.sql`."""
    _open: tuple[int, ...] = ()
    ti: "TaskInstance"
    task: "BaseOperator"

    @property
    def guard(self) -> str | None:
        """The language of the value in hand. It may be inside what is guarded, or be the whole that holds that."""
        path = f"{self.field}{self._keys}."
        for guarded, language in self.task.template_guards.items():
            if path.startswith(f"{guarded}.") or guarded.startswith(path):
                return language
        return None

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            if not value:
                return {}
            if self.task.template_guards:
                return {key: self._under(key, item) for key, item in value.items()}
            return dict(zip(value, map(self.value, value.values()), strict=True))
        if kind is tuple or kind is list:
            items = []
            for item in value:
                items.append(self.value(item))
            return items if kind is list else tuple(items)
        if kind in _INERT:
            return value
        if isinstance(value, str):
            return self._text(value)
        if hasattr(kind, "resolve_for"):
            reads = self.ti.untrusted_reads
            value = value.resolve_for(self.ti)
            return value if reads == self.ti.untrusted_reads else self._guarded_value(value)
        return self._other(value)

    def _under(self, key: Any, value: Any) -> Any:
        outer, self._keys = self._keys, f"{self._keys}.{key}"
        value = self.value(value)
        self._keys = outer
        return value

    def _guarded_value(self, value: Any) -> Any:
        """A value that fills a whole field is checked as if a template had put it there."""
        self.ti.untrusted_fields |= {self.field}
        if self.guard is None or self.ti.host.trust_conf:
            return value
        from aioflow.model.templates.jinja import checked

        return checked(self, value)

    def _text(self, text: str) -> Any:
        task = self.task
        dag = task.dag
        is_file = bool(task.template_ext) and text.lower().endswith(tuple(map(str.lower, task.template_ext)))
        if is_file or dag.jinja_environment_kwargs or ("{" in text and ("{{" in text or "{%" in text or "{#" in text)):
            from aioflow.model.templates.jinja import render

            self.used_jinja = True
            return render(self, text, is_file)
        # This is all that Jinja would do to such text.
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if text.endswith("\n"):
            text = text[:-1]
        return _as_native(text) if renders_natively(task) else text

    def _other(self, value: Any) -> Any:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self.value, value))
        if type(value) in (set, frozenset):
            return type(value)(map(self.value, value))
        if isinstance(value, dict):
            value = copy.copy(value)
            value.update(self.value(dict(value)))
            return value
        if isinstance(value, list):
            value = copy.copy(value)
            value[:] = map(self.value, value)
            return value
        fields = nested_fields(value)
        if not fields and self.task.renders_itself:
            self.task._render_nested_template_fields(value, self.ti.context, None, named := NamedFields())
            fields = named.fields
        if not fields or id(value) in self._open:
            return value
        outer, self._open = self._open, (*self._open, id(value))
        value = copy.copy(value)
        for name in fields:
            # This also works on a frozen dataclass.
            object.__setattr__(value, name, self.value(_field(value, name)))
        self._open = outer
        return value


class NamedFields(set[int]):
    """Asks an operator which fields of an object are templates. Airflow's way is to render the object in place."""

    fields: Collection[str] = ()


def nested_fields(value: Any) -> Collection[str]:
    """The `template_fields` of an object in a task's field."""
    fields = None if isinstance(value, type) else getattr(value, "template_fields", None)
    return [fields] if isinstance(fields, str) else fields if isinstance(fields, list | tuple | set) else ()


def renders_natively(task: "BaseOperator") -> bool:
    own = task.render_template_as_native_obj
    return bool(task.dag.render_template_as_native_obj if own is None else own)


def _as_native(text: str) -> Any:
    import ast

    try:
        return ast.literal_eval(ast.parse(text, mode="eval"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _field(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise DagDefinitionError(
            f"{type(owner).__name__} lists {name!r} in template_fields but has no such attribute. "
            f"Set self.{name} in its constructor."
        ) from None


def render_fields(task: "BaseOperator", ti: "TaskInstance") -> None:
    """Replace each of the task's template fields with its rendered value."""
    rendering = Rendering()
    rendering.ti = ti
    rendering.task = task
    fields = task.template_fields
    if type(fields) is str:
        fields = (fields,)
    if renders_itself := task.renders_itself:
        task.render_template_fields(ti.context)
    else:
        for name in fields:
            value = getattr(task, name, _ABSENT)
            if value is not None:
                rendering.field = name
                setattr(task, name, rendering.value(_field(task, name) if value is _ABSENT else value))
    if renders_itself or rendering.used_jinja:
        ti.show("rendered", {name: shown(getattr(task, name)) for name in fields})


def read_template_files(task: "BaseOperator") -> None:
    """Put the text of each template file in place of its name."""

    def read(value: Any) -> Any:
        if isinstance(value, str) and value.endswith(tuple(task.template_ext)):
            environment = task.dag.get_template_env()
            return environment.loader.get_source(environment, value)[0]
        return list(map(read, value)) if type(value) is list else value

    for name in task.template_fields:
        setattr(task, name, read(_field(task, name)))


def render_value(
    value: Any,
    ti: "TaskInstance",
    *,
    task: "BaseOperator | None" = None,
    field: str = "",
    names: Mapping[str, Any] | None = None,
) -> Any:
    """Render one value as if it were in that field of the task, guard included."""
    rendering = Rendering()
    rendering.ti = ti
    rendering.task = ti.task if task is None else task
    rendering.field = field
    rendering.names = names
    return rendering.value(value)


def shown(value: Any) -> Any:
    """A rendered field as plain JSON of bounded size, with secrets masked before anything is cut."""
    return _Excerpt().cut(value)


class _Excerpt:
    room = LONGEST_SHOWN_FIELD

    def cut(self, item: Any) -> Any:
        self.room -= 4
        if type(item) is str:
            return self._text(item)
        if isinstance(item, (list, tuple, set, frozenset)):
            members: list[Any] = []
            for member in item:
                if self.room <= 0:
                    return [*members, "..."]
                members.append(self.cut(member))
            return members
        if isinstance(item, (dict, Mapping)):
            pairs: dict[str, Any] = {}
            for key, member in item.items():
                if self.room <= 0:
                    return {**pairs, "...": "..."}
                name = str(self.cut(key))
                pairs[name] = MASK if isinstance(member, str) and is_sensitive(name) else self.cut(member)
            return pairs
        try:
            item = codec.plain(item)
        except Exception:
            # A field may hold any object, and one that cannot be shown can still be used.
            item = f"<{type(item).__name__}>"
        return self._text(item) if isinstance(item, str) else self.cut(item) if isinstance(item, dict) else item

    def _text(self, text: str) -> str:
        text, left = mask(text), max(self.room, 0)
        self.room -= len(text)
        return text if len(text) <= left else f"{text[:left]}... ({len(text)} characters)"
