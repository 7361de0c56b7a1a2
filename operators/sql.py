"""Operators that run SQL."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from aioflow.connections import get_connection
from aioflow.exceptions import AirflowException, DagDefinitionError, InvalidRequest
from aioflow.hooks.by_type import hook_for, provided_hook
from aioflow.hooks.databases import MsSqlHook, MySqlHook, PostgresHook, SqliteHook
from aioflow.hooks.sql import DbApiHook, fetch_all_handler, hook_class_for
from aioflow.hooks.support import SWITCHES
from aioflow.model.host import overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.context import Context, instance_of
from aioflow.model.runtime.invoke import invoke
from aioflow.model.settings.connection import Connection
from aioflow.model.templates.untrusted import ReturnsContent
from aioflow.operators.branch import SkipMixin


class BaseSQLOperator(BaseOperator):
    """The base of the SQL operators. The connection's type chooses the hook.

    Names of tables and columns are always quoted, so one cannot be a subquery. A plain name means what it would
    unquoted: put a part in quotes to keep its capitals.
    """

    template_fields: Sequence[str] = ("conn_id", "database", "hook_params")
    template_ext: Sequence[str] = (".sql",)
    template_guards = {"sql": "sql", "partition_clause": "sql"}
    hook_class: type[DbApiHook] | None = None
    """By default the connection's type picks the hook."""

    def __init__(
        self,
        *,
        conn_id: str | None = None,
        database: str | None = None,
        hook_params: Mapping[str, Any] | None = None,
        retry_on_failure: bool = True,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.database = database
        self.hook_params = hook_params or {}
        self.retry_on_failure = retry_on_failure

    def get_db_hook(self) -> DbApiHook:
        if not self.conn_id:
            raise DagDefinitionError(f"Task {self.task_id!r} names no database. Give it a conn_id.")
        if self.hook_class is None and provided_hook((connection := get_connection(self.conn_id)).conn_type):
            return self._providers_hook(connection)
        hook_class = self.hook_class or hook_class_for(connection)
        database = {"database": self.database} if self.database else {}
        return hook_class(self.conn_id, **{**self.hook_params, **database})

    def _providers_hook(self, connection: Connection) -> DbApiHook:
        hook: DbApiHook = hook_for(connection, **self.hook_params)
        if not hasattr(hook, "get_records"):
            raise InvalidRequest(
                f"Connection {self.conn_id!r} has the type {connection.conn_type!r}, which is not a database. "
                "Give the task another conn_id."
            )
        if self.database:
            hook.schema = self.database
        return hook

    async def first_row(self, hook: DbApiHook, sql: str, parameters: Any = None) -> list[Any]:
        """Empty if the query gives no row."""
        row = await invoke(hook.get_first, sql, parameters)
        return list(row.values() if isinstance(row, Mapping) else row or ())


class SQLExecuteQueryOperator(ReturnsContent, BaseSQLOperator):
    """Runs `sql`, which is text, a list of statements or the name of a .sql file, and returns its rows.

    All of it is one transaction, unless `autocommit` is set. Pass untrusted values in `parameters`.
    """

    template_fields: Sequence[str] = ("sql", "parameters", *BaseSQLOperator.template_fields)

    def __init__(
        self,
        *,
        sql: str | Iterable[str],
        autocommit: bool = False,
        parameters: Any = None,
        handler: Callable[[Any], Any] | None = fetch_all_handler,
        output_processor: Callable[[list[Any], list[Any]], Any] | None = None,
        split_statements: bool | None = None,
        return_last: bool = True,
        show_return_value_in_logs: bool = False,
        requires_result_fetch: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.autocommit = autocommit
        self.parameters = parameters
        self.handler = handler
        self.output_processor = output_processor
        self.split_statements = split_statements
        self.return_last = return_last
        self.show_return_value_in_logs = show_return_value_in_logs
        self.requires_result_fetch = requires_result_fetch

    @overridable
    async def execute(self, context: Context) -> Any:
        hook = self.get_db_hook()
        wanted = self.do_xcom_push or self.requires_result_fetch or self.show_return_value_in_logs
        handler = self.handler if wanted else None
        # Each provider's hook has its own default.
        split: Any = {} if self.split_statements is None else {"split_statements": self.split_statements}
        run = partial(hook.run, handler=handler, return_last=self.return_last, **split)
        output = await invoke(run, self.sql, self.autocommit, self.parameters)
        if handler is None:
            return None
        if self.show_return_value_in_logs:
            self.log.info("The result is %s", output)
        if self.output_processor is None:
            return output
        if self._has_one_result(hook):
            return (await invoke(self.output_processor, [output], hook.descriptions))[-1]
        return await invoke(self.output_processor, output, hook.descriptions)

    def _has_one_result(self, hook: Any) -> bool:
        if isinstance(hook, DbApiHook):
            return hook.returns_one_result(self.sql, self.split_statements, self.return_last)
        return isinstance(self.sql, str) and (self.return_last or self.split_statements is False)


class PostgresOperator(SQLExecuteQueryOperator):
    """`SQLExecuteQueryOperator`, with `postgres_conn_id`."""

    hook_class = PostgresHook

    def __init__(
        self,
        *,
        postgres_conn_id: str | None = None,
        conn_id: str = PostgresHook.default_conn_name,
        runtime_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(conn_id=postgres_conn_id or conn_id, **kwargs)
        if runtime_parameters:
            settings = (f"{name}={value}" for name, value in runtime_parameters.items())
            # The server splits these options at spaces that have no backslash before them.
            options = " ".join("-c " + each.replace("\\", "\\\\").replace(" ", "\\ ") for each in settings)
            self.hook_params = {"options": options, **self.hook_params}


class MySqlOperator(SQLExecuteQueryOperator):
    """`SQLExecuteQueryOperator`, with `mysql_conn_id`."""

    hook_class = MySqlHook

    def __init__(
        self, *, mysql_conn_id: str | None = None, conn_id: str = MySqlHook.default_conn_name, **kwargs: Any
    ) -> None:
        super().__init__(conn_id=mysql_conn_id or conn_id, **kwargs)


class SqliteOperator(SQLExecuteQueryOperator):
    """`SQLExecuteQueryOperator`, with `sqlite_conn_id`."""

    hook_class = SqliteHook

    def __init__(
        self, *, sqlite_conn_id: str | None = None, conn_id: str = SqliteHook.default_conn_name, **kwargs: Any
    ) -> None:
        super().__init__(conn_id=sqlite_conn_id or conn_id, **kwargs)


class MsSqlOperator(SQLExecuteQueryOperator):
    """`SQLExecuteQueryOperator`, with `mssql_conn_id`."""

    hook_class = MsSqlHook

    def __init__(
        self, *, mssql_conn_id: str | None = None, conn_id: str = MsSqlHook.default_conn_name, **kwargs: Any
    ) -> None:
        super().__init__(conn_id=mssql_conn_id or conn_id, **kwargs)


class BranchSQLOperator(BaseSQLOperator, SkipMixin):
    """Follows one set of tasks or the other, by the first value that the query gives."""

    template_fields: Sequence[str] = ("sql", "parameters", *BaseSQLOperator.template_fields)

    def __init__(
        self,
        *,
        sql: str,
        follow_task_ids_if_true: str | Sequence[str],
        follow_task_ids_if_false: str | Sequence[str],
        conn_id: str = DbApiHook.default_conn_name,
        parameters: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(conn_id=conn_id, **kwargs)
        self.sql = sql
        self.parameters = parameters
        self.follow_task_ids_if_true = follow_task_ids_if_true
        self.follow_task_ids_if_false = follow_task_ids_if_false

    @overridable
    async def execute(self, context: Context) -> None:
        row = await self.first_row(self.get_db_hook(), self.sql, self.parameters)
        if not row:
            raise AirflowException("The query gave no row. It must give one, with a true or false value.")
        follow = self.follow_task_ids_if_true if _truth(row[0]) else self.follow_task_ids_if_false
        self.skip_all_except(instance_of(context), follow)


def _truth(value: Any) -> bool:
    if isinstance(value, int):
        return bool(value)
    word = str(value).strip().lower()
    if word not in SWITCHES:
        raise AirflowException(f"The query gave {value!r}. It must give a boolean, a whole number, or yes or no.")
    return SWITCHES[word]
