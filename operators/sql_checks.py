"""Operators that fail when the data in a database is not as expected."""

import operator
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from math import inf
from typing import Any

from aioflow.exceptions import AirflowException, AirflowFailException, DagDefinitionError
from aioflow.model.host import overridable
from aioflow.model.runtime.context import Context
from aioflow.operators.sql import BaseSQLOperator

_MEASURES = {
    "null_check": "COUNT(*) - COUNT({0})",
    "distinct_check": "COUNT(DISTINCT {0})",
    "unique_check": "COUNT({0}) - COUNT(DISTINCT {0})",
    "min": "MIN({0})",
    "max": "MAX({0})",
}
# Each comparison, and the direction in which a tolerance moves its bound.
_COMPARISONS = {
    "greater_than": [(operator.gt, -1)],
    "geq_to": [(operator.ge, -1)],
    "less_than": [(operator.lt, 1)],
    "leq_to": [(operator.le, 1)],
    "equal_to": [(operator.ge, -1), (operator.le, 1)],
}
# A negative ratio would be under every threshold, and so pass any change in a metric such as a loss.
_RATIOS: dict[str, Callable[[float, float], float]] = {
    "max_over_min": lambda now, before: max(now / before, before / now) if now / before > 0 else inf,
    "relative_diff": lambda now, before: abs((now - before) / before),
}


class _Check(BaseSQLOperator):
    @overridable
    async def execute(self, context: Context) -> None:
        if failures := await self.failures(context):
            error = AirflowException if self.retry_on_failure else AirflowFailException
            raise error("The check failed: " + "; ".join(failures) + ".")
        self.log.info("The check passed.")

    async def failures(self, context: Context) -> list[str]:
        raise NotImplementedError


class SQLCheckOperator(_Check):
    """Passes if every value in the query's first row is true."""

    template_fields: Sequence[str] = ("sql", "parameters", *BaseSQLOperator.template_fields)
    template_ext: Sequence[str] = (".sql", ".hql")

    def __init__(self, *, sql: str, parameters: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.parameters = parameters

    async def failures(self, context: Context) -> list[str]:
        row = await self.first_row(self.get_db_hook(), self.sql, self.parameters)
        if not row:
            return ["the query gave no row"]
        return [] if self.accepts(row) else [f"the query gave {row}, {self.expectation()}"]

    def accepts(self, row: list[Any]) -> bool:
        return all(row)

    def expectation(self) -> str:
        return "where every value must be true"


class SQLValueCheckOperator(SQLCheckOperator):
    """Passes if every value in the first row is `pass_value`. `tolerance` is a fraction of it."""

    template_fields: Sequence[str] = ("pass_value", *SQLCheckOperator.template_fields)

    def __init__(self, *, pass_value: Any, tolerance: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pass_value = pass_value
        self.tolerance = tolerance

    def accepts(self, row: list[Any]) -> bool:
        if not isinstance(_number(self.pass_value), float):
            return all(str(value) == str(self.pass_value) for value in row)
        return all(_meets(value, {"equal_to": self.pass_value, "tolerance": self.tolerance}) for value in row)

    def expectation(self) -> str:
        return f"not {self.pass_value}" + (f" with a tolerance of {self.tolerance}" if self.tolerance else "")


class SQLThresholdCheckOperator(SQLCheckOperator):
    """Passes if the query's value is between two thresholds, each a number or a query."""

    template_fields: Sequence[str] = ("min_threshold", "max_threshold", *SQLCheckOperator.template_fields)
    template_guards = {"sql": "sql", "min_threshold": "sql", "max_threshold": "sql"}

    def __init__(self, *, min_threshold: Any, max_threshold: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.min_threshold = min_threshold
        self.max_threshold = max_threshold

    async def failures(self, context: Context) -> list[str]:
        self._bounds = {}
        for name, bound in (("geq_to", _number(self.min_threshold)), ("leq_to", _number(self.max_threshold))):
            row = await self.first_row(self.get_db_hook(), bound) if isinstance(bound, str) else [bound]
            if not row or row[0] is None:
                return [f"the threshold {bound!r} gave no value"]
            self._bounds[name] = row[0]
        return await super().failures(context)

    def accepts(self, row: list[Any]) -> bool:
        return _meets(row[0], self._bounds)

    def expectation(self) -> str:
        return f"not from {self._bounds['geq_to']} to {self._bounds['leq_to']}"


class SQLIntervalCheckOperator(_Check):
    """Passes if each metric on the run's date is near its value `days_back` days before.

    Negative values are compared by size, and a change of sign fails `max_over_min`.
    """

    template_fields: Sequence[str] = ("table", *BaseSQLOperator.template_fields)

    def __init__(
        self,
        *,
        table: str,
        metrics_thresholds: Mapping[str, float],
        date_filter_column: str = "ds",
        days_back: int = -7,
        ratio_formula: str = "max_over_min",
        ignore_zero: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if ratio_formula not in _RATIOS:
            raise DagDefinitionError(f"ratio_formula is {ratio_formula!r}. Use {' or '.join(_RATIOS)}.")
        self.table = table
        self.metrics_thresholds = metrics_thresholds
        self.date_filter_column = date_filter_column
        self.days_back = -abs(days_back)
        self.ratio_formula = ratio_formula
        self.ignore_zero = ignore_zero

    async def failures(self, context: Context) -> list[str]:
        hook = self.get_db_hook()
        table, column = hook.driver.quote(self.table), hook.driver.quote(self.date_filter_column)
        rows = []
        for days in (0, self.days_back):
            day = (context["logical_date"] + timedelta(days)).strftime("%Y-%m-%d")
            sql = f"SELECT {_aliased(self.metrics_thresholds)} FROM {table} WHERE {column} = '{day}'"
            rows.append(await self.first_row(hook, sql))
            if not rows[-1]:
                return [f"there is no row for {day}"]
        return [
            f"{metric} is {now} and was {before}, with a {self.ratio_formula} threshold of {threshold}"
            for (metric, threshold), now, before in zip(self.metrics_thresholds.items(), *rows, strict=True)
            if not self._is_near(now, before, threshold)
        ]

    def _is_near(self, now: Any, before: Any, threshold: float) -> bool:
        if now is None or before is None:
            return False
        if now == 0 or before == 0:
            return self.ignore_zero
        return _RATIOS[self.ratio_formula](float(now), float(before)) < threshold


class _TableCheck(_Check):
    template_fields: Sequence[str] = ("table", "partition_clause", *BaseSQLOperator.template_fields)

    def __init__(self, *, table: str, partition_clause: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.partition_clause = partition_clause

    def source(self, table: str, own_clause: str | None) -> str:
        clauses = " AND ".join(f"({clause})" for clause in (self.partition_clause, own_clause) if clause)
        return f"{table} WHERE {clauses}" if clauses else table


class SQLColumnCheckOperator(_TableCheck):
    """`column_mapping` is like `{"id": {"null_check": {"equal_to": 0}, "min": {"greater_than": 5}}}`."""

    template_fields: Sequence[str] = ("column_mapping", *_TableCheck.template_fields)
    template_guards = {"partition_clause": "sql", "column_mapping": "sql"}

    def __init__(
        self, *, column_mapping: Mapping[str, Mapping[str, Mapping[str, Any]]], accept_none: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        for column, checks in column_mapping.items():
            for name, rule in checks.items():
                if name not in _MEASURES:
                    raise DagDefinitionError(f"{column!r} has the unknown check {name!r}. Use {', '.join(_MEASURES)}.")
                comparisons = rule.keys() - {"tolerance", "partition_clause"}
                if not comparisons or comparisons - _COMPARISONS.keys():
                    raise DagDefinitionError(
                        f"The {name} of {column!r} has the keys {list(rule)}. Give one or more of "
                        f"{', '.join(_COMPARISONS)}, and optionally tolerance and partition_clause."
                    )
        self.column_mapping = column_mapping
        self.accept_none = accept_none

    async def failures(self, context: Context) -> list[str]:
        hook = self.get_db_hook()
        # The checks that look at the same rows share one scan.
        scans: dict[str | None, list[tuple[str, str, Mapping[str, Any]]]] = {}
        for column, checks in self.column_mapping.items():
            for name, rule in checks.items():
                scans.setdefault(rule.get("partition_clause"), []).append((column, name, rule))
        failures = []
        for clause, scan in scans.items():
            measures = _aliased([_MEASURES[name].format(hook.driver.quote(column)) for column, name, _ in scan])
            source = self.source(hook.driver.quote(self.table), clause)
            row = await self.first_row(hook, f"SELECT {measures} FROM {source}")
            for (column, name, rule), value in zip(scan, row, strict=True):
                if not _meets(0 if value is None and self.accept_none else value, rule):
                    failures.append(f"the {name} of {column} is {value}, against {dict(rule)}")
        return failures


class SQLTableCheckOperator(_TableCheck):
    """`checks` is like `{"enough": {"check_statement": "COUNT(*) >= 1000"}}`. A statement may also test each row."""

    template_fields: Sequence[str] = ("checks", *_TableCheck.template_fields)
    template_guards = {"partition_clause": "sql", "checks": "sql"}

    def __init__(self, *, checks: Mapping[str, Mapping[str, str]], accept_none: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name, check in checks.items():
            if check.keys() - {"partition_clause"} != {"check_statement"}:
                raise DagDefinitionError(f"The check {name!r} takes check_statement, and optionally partition_clause.")
        self.checks = checks
        self.accept_none = accept_none

    async def failures(self, context: Context) -> list[str]:
        hook, failures = self.get_db_hook(), []
        for name, check in self.checks.items():
            source = self.source(hook.driver.quote(self.table), check.get("partition_clause"))
            outcomes = f"SELECT CASE WHEN {check['check_statement']} THEN 1 ELSE 0 END AS passed FROM {source}"
            [passed] = await self.first_row(hook, f"SELECT MIN(passed) AS passed FROM ({outcomes}) outcomes")
            if passed == 0:
                failures.append(f"{name} ({check['check_statement']}) does not hold")
            elif passed is None and not self.accept_none:
                failures.append(f"{name} found no rows")
        return failures


def _aliased(expressions: Any) -> str:
    """A cursor that gives dicts would merge columns with the same name."""
    return ", ".join(f"{expression} AS value_{number}" for number, expression in enumerate(expressions))


def _number(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def _meets(value: Any, rule: Mapping[str, Any]) -> bool:
    for name in _COMPARISONS.keys() & rule.keys():
        for compare, direction in _COMPARISONS[name]:
            measured, bound = _number(value), _number(rule[name])
            if rule.get("tolerance"):
                bound += direction * abs(bound) * float(rule["tolerance"])
            if measured is None or isinstance(measured, float) != isinstance(bound, float):
                return False
            # Dates come from some drivers, and from templates, as text.
            if isinstance(measured, str) or isinstance(bound, str):
                measured, bound = str(measured), str(bound)
            if not compare(measured, bound):
                return False
    return True
