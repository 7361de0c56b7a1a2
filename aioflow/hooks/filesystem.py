"""A folder that a connection names."""

from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import connection_or_default


class FSHook(BaseHook):
    """A folder that a connection names."""

    conn_name_attr = "fs_conn_id"
    default_conn_name = "fs_default"
    conn_type = "fs"

    def __init__(self, fs_conn_id: str = default_conn_name, conn_id: str | None = None) -> None:
        super().__init__()
        self.fs_conn_id = conn_id or fs_conn_id

    def get_path(self) -> str:
        """The extra `path`. If `fs_default` is not defined it is the root, as in a new Airflow."""
        connection = connection_or_default(self.fs_conn_id, self.default_conn_name)
        return str(connection.extra_dejson.get("path", "" if connection.conn_type else "/"))
