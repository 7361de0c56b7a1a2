"""A DAG's or a task's `params`, and the check of a run's `conf` against them."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import DagDefinitionError, ParamValidationError
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.operator import BaseOperator


class _NotSet:
    def __repr__(self) -> str:
        return "NOTSET"

    def __reduce__(self) -> str:
        return "NOTSET"


NOTSET: Any = _NotSet()
_LONGEST_MESSAGE = 300


class Param:
    """A default, and the JSON Schema that any value must fit, as keywords or as `schema=`.

    One with no default is required. `format` is checked for dates, times, durations and email addresses. A `conf` that
    does not fit is refused with `ParamValidationError`, and no run is made. A DAG with a schedule needs defaults that
    fit. `title`, `description` and `values_display` label it in the web UI's form.
    """

    needs_zone = True
    """Whether the format `date-time` refuses a time that has no offset."""

    def __init__(self, default: Any = NOTSET, description: str | None = None, **keywords: Any) -> None:
        self.value = default
        self.description = description
        self.schema: dict[str, Any] = keywords.pop("schema", None) or keywords
        self._validator: Any = None

    def __repr__(self) -> str:
        return f"Param({self.value!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_validator": None}

    @property
    def has_value(self) -> bool:
        return self.value is not NOTSET and self.value is not None

    def resolve(self, value: Any = NOTSET, suppress_exception: bool = False) -> Any:
        """The given value or else the default, after validation."""
        value = self.value if value is NOTSET else value
        problem = self.problem(value)
        if problem and not suppress_exception:
            raise ParamValidationError(f"The param {problem}.")
        return None if problem else value

    def problem(self, value: Any) -> str | None:
        if value is NOTSET:
            return "has no default and was given no value"
        if not self.schema:
            return None
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        try:
            error = best_match(self._checker().iter_errors(codec.plain(value)))
        except Unresolvable as missing:
            return f"has a schema that refers to {missing.ref}, which is not part of it"
        if error is None:
            return None
        where = "".join(f"[{step!r}]" for step in error.absolute_path)
        message = error.message
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        return f"does not fit its schema{where and ' at '}{where}: {message}"

    def dump(self) -> dict[str, Any]:
        return {
            "value": None if self.value is NOTSET else codec.plain(self.value),
            "required": self.value is NOTSET,
            "description": self.description,
            "schema": codec.plain(self.schema),
            **({"needs_zone": False} if not self.needs_zone and "date-time" in str(self.schema) else {}),
        }

    def _checker(self) -> Any:
        if self._validator is None:
            import jsonschema
            from referencing import Registry

            schema = codec.plain(self.schema)
            kind = jsonschema.validators.validator_for(schema)
            try:
                kind.check_schema(schema)
            except jsonschema.SchemaError as error:
                raise DagDefinitionError(
                    f"A Param's {'.'.join(map(str, error.absolute_path))} is not valid JSON Schema: {error.message}. "
                    "Types are string, integer, number, boolean, array, object and null."
                ) from None
            formats = jsonschema.FormatChecker()
            # jsonschema passes any text as one of these unless further packages are installed.
            formats.checks("date-time", ValueError)(partial(_is_date_time, needs_zone=self.needs_zone))
            formats.checks("duration", ValueError)(_is_duration)
            # With an empty registry, a `$ref` is never fetched from the network.
            self._validator = kind(schema, format_checker=formats, registry=Registry())
        return self._validator


class AirflowParam(Param):
    """`Param` under Airflow's import paths."""

    needs_zone = False


def _is_date_time(value: Any, needs_zone: bool) -> bool:
    from datetime import datetime

    return not isinstance(value, str) or datetime.fromisoformat(value.upper()).tzinfo is not None or not needs_zone


def _is_duration(value: Any) -> bool:
    import pendulum

    return not isinstance(value, str) or isinstance(pendulum.parse(value), pendulum.Duration)


class ParamsDict(MutableMapping[str, Any]):
    """Params by name. Reading one gives its value; `get_param` gives the `Param`."""

    __slots__ = ("_params",)

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        self._params: dict[str, Param] = {}
        if params is not None and not isinstance(params, Mapping):
            raise DagDefinitionError(f"params must be a dict of names and defaults, not {type(params).__name__}.")
        for name, value in _declared(params).items():
            self._params[name] = _as_param(value)

    def __getitem__(self, name: str) -> Any:
        param = self._params[name]
        _refuse(name, param.problem(param.value))
        return param.value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._params and not isinstance(value, Param):
            # A copy, since one Param may be shared by many DAGs.
            param = copy.copy(self._params[name])
            _refuse(name, param.problem(value))
            param.value = value
            value = param
        self._params[name] = _as_param(value)

    def __delitem__(self, name: str) -> None:
        del self._params[name]

    def __contains__(self, name: object) -> bool:
        return name in self._params

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __repr__(self) -> str:
        return repr(self.dump())

    def update(self, other: Any = (), /, **more: Any) -> None:
        super().update(_declared(other), **more)

    def copy(self) -> "ParamsDict":
        return ParamsDict(self)

    __copy__ = copy

    def declared(self) -> Mapping[str, Param]:
        return self._params

    def unshared(self) -> "ParamsDict":
        """A copy whose lists and dicts are copies too."""
        params = ParamsDict()
        for name, shared in self._params.items():
            param = params._params[name] = copy.copy(shared)
            param.value = _fresh(shared.value)
        return params

    def add_missing(self, other: Mapping[str, Any]) -> None:
        self.update({name: param for name, param in _declared(other).items() if name not in self._params})

    def get_param(self, name: str) -> Param:
        return self._params[name]

    def dump(self) -> dict[str, Any]:
        return {name: None if param.value is NOTSET else param.value for name, param in self._params.items()}

    def validate(self) -> dict[str, Any]:
        return dict(self)

    def check_defaults(self, all_needed: bool = False) -> None:
        """Refuse a broken schema. A default that does not fit makes the param required, so no schedule works."""
        for name, param in self._params.items():
            if all_needed and (problem := param.problem(param.value)):
                raise DagDefinitionError(f"Param {name!r} {problem}. A DAG with a schedule needs defaults that fit.")
            if param.schema:
                param._checker()

    def describe(self) -> dict[str, dict[str, Any]]:
        """Plain JSON: by name, `value`, `required`, `description` and `schema`."""
        return {name: param.dump() for name, param in self._params.items()}

    @classmethod
    def from_description(cls, described: Mapping[str, Mapping[str, Any]]) -> "ParamsDict":
        return cls(
            {
                name: (Param if item.get("needs_zone", True) else AirflowParam)(
                    NOTSET if item["required"] else item["value"], item["description"], schema=item["schema"]
                )
                for name, item in described.items()
            }
        )

    def check(self, conf: Mapping[str, Any], dag_id: str) -> None:
        problems = [
            f"{name!r} {problem}"
            for name, param in self._params.items()
            if (problem := param.problem(conf.get(name, param.value)))
        ]
        if problems:
            raise ParamValidationError(
                f"The conf does not fit the params of DAG {dag_id!r}: {'; '.join(problems)}. "
                "Correct the conf and trigger again. No run was created."
            )


class ContextParams(ParamsDict):
    """The `params` of a try's context. What is set here is set there too."""

    __slots__ = ("_values",)

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._values = values

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._values[name] = self._params[name].value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        del self._values[name]


def _declared(params: Any) -> Any:
    return params._params if isinstance(params, ParamsDict) else params or {}


def _as_param(value: Any) -> Param:
    return value if isinstance(value, Param) else Param(value)


def _refuse(name: str, problem: str | None) -> None:
    if problem:
        raise ParamValidationError(f"Param {name!r} {problem}. Pass a value that fits in the run's conf.")


def check_conf(dag: "DAG", conf: Mapping[str, Any] | None) -> None:
    if dag.params:
        dag.params.check(conf or {}, dag.dag_id)


def resolve_params(task: "BaseOperator", conf: dict[str, Any]) -> dict[str, Any]:
    """`conf` over the task's params over the DAG's. Defaults are copied, so no task can change them for another."""
    conf = conf if task.dag.dialect.conf_overrides_params else {}
    shared, own = _declared(task.dag.params), _declared(task.declared_params)
    values = {}
    for name, declared in {**shared, **own}.items():
        param = _as_param(declared)
        value = values[name] = conf[name] if name in conf else _fresh(param.value)
        if name in own and task.params_are_asked_for:
            values[name] = None if value is NOTSET else value
        # The DAG's own schemas were checked when the run was created.
        elif value is NOTSET or param is not shared.get(name):
            _refuse(name, param.problem(value))
    return values | conf


def _fresh(value: Any) -> Any:
    if type(value) is dict:
        return {key: _fresh(item) for key, item in value.items()}
    return type(value)(map(_fresh, value)) if type(value) in (list, set) else value
