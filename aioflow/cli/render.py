"""`aioflow render`: a task's fields as a run would fill them in."""

import asyncio
import json
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, dag_files, output
from aioflow.engine.api.inputs import encode_conf
from aioflow.engine.oneshot.home import stored_secrets
from aioflow.engine.oneshot.rendering import rendered_fields
from aioflow.engine.oneshot.single_run import scratch_engine
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.params import check_conf
from aioflow.model.settings.environment import register_environment
from aioflow.model.support.names import hint
from aioflow.store.records import timestamp


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.argument("task_id", metavar="TASK")
@common.dag_option
@common.logical_date_option
@common.partition_option
@common.conf_option
@click.option("--map-index", type=common.whole(0), default=0, help="Which instance of a mapped task.")
@common.trust_conf_option
@common.home_option
@common.airflow_version_option
@common.json_option
def render(
    file: Path,
    task_id: str,
    dag_id: str | None,
    logical_date: str | None,
    partition_key: str | None,
    conf: str | None,
    map_index: int,
    trust_conf: bool | None,
    home: Path | None,
    airflow_version: str | None,
    as_json: bool,
) -> None:
    """Show a task's rendered fields without running it."""
    given = common.parse_json(conf, "--conf")
    stored_conf = encode_conf({} if given is None else given)
    when = None if logical_date is None else timestamp(logical_date)
    with output.stdout_reserved() as stdout:
        register_environment()
        secrets = stored_secrets(home)
        dag = dag_files.load_dag(file, dag_id, secrets, airflow_version)
        if task_id not in dag.task_dict:
            raise AirflowNotFoundException(f"DAG {dag.dag_id!r} has no task {task_id!r}.{hint(task_id, dag.task_dict)}")
        check_conf(dag, given)
        with scratch_engine(dag, secrets, trust_conf=trust_conf) as engine:
            fields = asyncio.run(
                rendered_fields(engine, dag.task_dict[task_id], when, stored_conf, map_index, partition_key)
            )
        if as_json:
            output.print_json({"dag_id": dag.dag_id, "task_id": task_id, "fields": fields}, stdout)
        else:
            click.echo(_as_text(fields) or f"{task_id} has nothing in its template fields.", stdout)


def _as_text(fields: dict[str, Any]) -> str:
    blocks = []
    for name, value in fields.items():
        if value not in (None, {}, []):
            text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            blocks.append("\n".join([f"# {name}", *map(output.printable, text.expandtabs(4).splitlines())]))
    return "\n\n".join(blocks)
