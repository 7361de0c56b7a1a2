"""Runs SQL on Snowflake, and loads staged files into its tables."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from aioflow.exceptions import AirflowException
from aioflow.hooks.snowflake import SnowflakeHook, as_dictionaries, sql_literal
from aioflow.hooks.sql import fetch_all_handler
from aioflow.model.host import overridable
from aioflow.model.runtime.context import Context
from aioflow.operators.sql import BaseSQLOperator, SQLExecuteQueryOperator
from aioflow.operators.sql_checks import SQLCheckOperator, SQLIntervalCheckOperator, SQLValueCheckOperator

_FORMAT_TYPES = ("CSV", "JSON", "AVRO", "ORC", "PARQUET", "XML")
_PLAIN_LOCATION = re.compile(r"@(?!.*(--|//))[A-Za-z0-9_$.~%/=-]+")
_ROOT_OR_FOLDER = re.compile(r"(\w+://[^/]+(/.*/|/)?)?")
_MOST_FILES_PER_COPY = 1000


class _OnSnowflake(BaseSQLOperator):
    hook_class = SnowflakeHook
    ui_color = "#ededed"

    def __init__(
        self,
        *,
        snowflake_conn_id: str | None = None,
        conn_id: str = SnowflakeHook.default_conn_name,
        warehouse: str | None = None,
        role: str | None = None,
        schema: str | None = None,
        authenticator: str | None = None,
        session_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(conn_id=snowflake_conn_id or conn_id, **kwargs)
        self.schema = schema
        session = {
            "warehouse": warehouse,
            "role": role,
            "schema": schema,
            "authenticator": authenticator,
            "session_parameters": session_parameters,
        }
        self.hook_params = {**{name: value for name, value in session.items() if value}, **self.hook_params}

    @property
    def snowflake_conn_id(self) -> str | None:
        return self.conn_id


def _name_columns(results: list[Any], descriptions: list[Any]) -> list[Any]:
    return [as_dictionaries(rows, description) for rows, description in zip(results, descriptions, strict=True)]


class SnowflakeOperator(_OnSnowflake, SQLExecuteQueryOperator):
    """Runs a script on Snowflake, and returns the last statement's rows as dicts.

    Each Snowflake operator takes `snowflake_conn_id`, `warehouse`, `database`, `schema`, `role`, `authenticator` and
    `session_parameters`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_processor = self.output_processor or _name_columns


class SnowflakeCheckOperator(_OnSnowflake, SQLCheckOperator):
    """`SQLCheckOperator` on Snowflake."""


class SnowflakeValueCheckOperator(_OnSnowflake, SQLValueCheckOperator):
    """`SQLValueCheckOperator` on Snowflake."""


class SnowflakeIntervalCheckOperator(_OnSnowflake, SQLIntervalCheckOperator):
    """`SQLIntervalCheckOperator` on Snowflake."""


class CopyFromExternalStageToSnowflakeOperator(_OnSnowflake):
    """Runs `COPY INTO`. `file_format`, `copy_options` and `validation_mode` are SQL, and the rest is quoted.

    `file_format="csv"` means your format of that name if there is one, and otherwise `(TYPE = CSV)`. Each statement
    loads up to 1,000 files. An empty list of files loads nothing, where Airflow loads the whole stage.
    """

    template_fields: Sequence[str] = ("files", "prefix", "pattern", *BaseSQLOperator.template_fields)
    template_ext: Sequence[str] = ()
    template_guards = {"file_format": "sql", "copy_options": "sql", "validation_mode": "sql"}

    def __init__(
        self,
        *,
        files: str | Sequence[str] | None = None,
        table: str,
        stage: str,
        prefix: str | None = None,
        file_format: str,
        columns_array: Sequence[str] | None = None,
        pattern: str | None = None,
        autocommit: bool = True,
        copy_options: str | None = None,
        validation_mode: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.files = files
        self.table = table
        self.stage = stage
        self.prefix = prefix
        self.file_format = file_format
        self.columns_array = columns_array
        self.pattern = pattern
        self.autocommit = autocommit
        self.copy_options = copy_options
        self.validation_mode = validation_mode

    def files_to_load(self) -> str | Sequence[str] | None:
        return self.files

    @overridable
    async def execute(self, context: Context) -> None:
        files = self.files_to_load()
        files = [files] if isinstance(files, str) else files
        if files is not None and not files:
            # With no FILES clause, COPY would load the whole stage.
            self.log.info("Nothing was loaded, since the list of files is empty")
            return
        hook = self.get_db_hook()
        source, file_format = await self._source(hook), await self._file_format(hook)
        starts = range(0, len(files) if files else 1, _MOST_FILES_PER_COPY)
        statements = [self._copy(source, files and files[at : at + _MOST_FILES_PER_COPY], file_format) for at in starts]
        for rows in await hook.run(statements, self.autocommit, handler=fetch_all_handler):
            for row in rows or ():
                self.log.info("%s", row)

    async def _source(self, hook: Any) -> str:
        """Snowflake joins a stage's URL and a file's name as they are, so a slash is added unless one is there."""
        stage = self.stage.removeprefix("@").removesuffix("/")
        source = f"@{stage}/{self.prefix or ''}"
        if not self.prefix and stage.isidentifier():
            urls = [row["url"] or "" for row in await _named(hook, "STAGES", stage)]
            if urls and all(map(_ROOT_OR_FOLDER.fullmatch, urls)):
                source = f"@{stage}"
        return source if _PLAIN_LOCATION.fullmatch(source) else sql_literal(source)

    async def _file_format(self, hook: Any) -> str:
        """A bare `csv` is the user's named format if there is one, and otherwise the type."""
        name = self.file_format.strip().upper()
        if not name:
            raise AirflowException("file_format is empty. Give a format's name, or options like (TYPE = CSV).")
        if name in _FORMAT_TYPES and not await _named(hook, "FILE FORMATS", name):
            return f"(TYPE = {name})"
        return self.file_format

    def _copy(self, source: str, files: Sequence[str] | None, file_format: str) -> str:
        quote = SnowflakeHook.driver.quote
        target = quote(f"{self.schema}.{self.table}" if self.schema else self.table)
        if self.columns_array:
            target += f" ({', '.join(map(quote, self.columns_array))})"
        clauses = [
            f"COPY INTO {target}",
            f"FROM {source}",
            files and f"FILES = ({', '.join(map(sql_literal, files))})",
            self.pattern and f"PATTERN = {_pattern_literal(self.pattern)}",
            f"FILE_FORMAT = {file_format}",
            self.copy_options,
            self.validation_mode,
        ]
        return "\n".join(clause for clause in clauses if isinstance(clause, str) and clause)


async def _named(hook: Any, kind: str, name: str) -> list[dict[str, Any]]:
    rows = await hook.run(f"SHOW {kind}", autocommit=True, handler=fetch_all_handler, return_dictionaries=True)
    return [row for row in rows if row["name"] == name.upper()]


def _pattern_literal(pattern: str) -> str:
    """Keep the author's backslash escapes, but let none of them, and no quote, end the string."""
    return "'" + re.sub(r"(\\.)|(['\\])", lambda match: match[1] or match[2] * 2, pattern, flags=re.DOTALL) + "'"


class S3ToSnowflakeOperator(CopyFromExternalStageToSnowflakeOperator):
    """The older name, with `s3_keys` for `files`."""

    template_fields: Sequence[str] = ("s3_keys", *CopyFromExternalStageToSnowflakeOperator.template_fields)

    def __init__(self, *, s3_keys: str | Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.s3_keys = s3_keys

    def files_to_load(self) -> str | Sequence[str] | None:
        return self.files if self.s3_keys is None else self.s3_keys
