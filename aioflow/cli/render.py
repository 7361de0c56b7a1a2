"""`aioflow render`: a task's fields as a run would fill them in."""

import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common
from aioflow.connections.environment import register_environment
from aioflow.connections.secrets import mask_value
from aioflow.core.records import Run
from aioflow.engine.engine import Engine
from aioflow.engine.inputs import encode_conf
from aioflow.engine.home import stored_secrets
from aioflow.engine.options import home_of
from aioflow.engine.records import timestamp
from aioflow.exceptions import AirflowException, AirflowNotFoundException, InvalidRequest
from aioflow.model import codec
from aioflow.model.attempt import summarise
from aioflow.model.host import running
from aioflow.model.names import hint
from aioflow.model.operator import BaseOperator
from aioflow.model.params import check_conf
from aioflow.model.schedule import manual_interval
from aioflow.model.task_instance import TaskInstance


class _ImaginedRun(Run):
    """No task has run, so each XCom is a note that says where it would come from."""

    def xcom(self, task_id: str, key: str, map_index: int) -> str:
        return codec.encode(f"<{key} of {task_id}>")


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.argument("task_id", metavar="TASK")
@common.dag_option
@click.option("--logical-date", metavar="T", help="An ISO date or time, in UTC unless it says.  [default: now]")
@click.option("--conf", metavar="JSON", help="The run's conf.")
@click.option("--map-index", type=click.IntRange(0), default=0, help="Which instance of a mapped task.")
@click.option("--trust-conf", is_flag=True, default=None, help="Let conf text into commands and SQL unchecked.")
@common.home_option
@common.airflow_version_option
@common.json_option
def render(
    file: Path,
    task_id: str,
    dag_id: str | None,
    logical_date: str | None,
    conf: str | None,
    map_index: int,
    trust_conf: bool | None,
    home: Path | None,
    airflow_version: str | None,
    as_json: bool,
) -> None:
    """Show a task's rendered fields without running it."""
    given = common.parse_conf(conf)
    stored_conf = encode_conf({} if given is None else given)
    when = time.time() if logical_date is None else timestamp(logical_date)
    with common.stdout_reserved() as stdout, tempfile.TemporaryDirectory(prefix="aioflow-") as scratch:
        register_environment()
        secrets = stored_secrets(home_of(home))
        dag = common.load_dag(file, dag_id, secrets, airflow_version)
        if task_id not in dag.task_dict:
            raise AirflowNotFoundException(f"DAG {dag.dag_id!r} has no task {task_id!r}.{hint(task_id, dag.task_dict)}")
        check_conf(dag, given)
        database = f"sqlite:///{scratch}/aioflow.db"
        engine = Engine([dag], home=scratch, database=database, alone=True, inherit=secrets, trust_conf=trust_conf)
        fields = asyncio.run(_render(engine, dag.task_dict[task_id], when, stored_conf, map_index))
        if as_json:
            common.print_json({"dag_id": dag.dag_id, "task_id": task_id, "fields": fields}, stdout)
        else:
            click.echo(_as_text(fields) or f"{task_id} has nothing in its template fields.", stdout)


async def _render(engine: Engine, task: BaseOperator, when: float, conf: str, map_index: int) -> dict[str, Any]:
    async with engine:
        leader = engine.leader
        assert leader is not None
        run = _ImaginedRun(0, leader.catalog.dags[task.dag_id].plan, task.dag_id, "manual__render", when, when)
        run.conf, run.started_at = conf, leader.now()
        run.interval_start, run.interval_end = manual_interval(task.dag, when)
        ti = TaskInstance(task, run, leader.host, _instance(task, run, map_index), 1, run.started_at)
        running.set(ti)
        try:
            rendered = await asyncio.to_thread(task.prepare, ti)
        except Exception as error:
            raise AirflowException(f"Task {task.task_id!r} cannot be rendered: {summarise(error)}") from error
        finally:
            running.set(None)
    return {name: mask_value(codec.plain(getattr(rendered, name))) for name in rendered.template_fields}


def _instance(task: BaseOperator, run: Run, map_index: int) -> int:
    if task.expansion is None:
        return -1
    if task.expansion.sources:
        sources = ", ".join(sorted(task.expansion.sources))
        raise InvalidRequest(
            f"Task {task.task_id!r} expands over the result of {sources}, so only a run can render it."
        )
    length = task.expansion.length(run) or 0
    if map_index >= length:
        raise InvalidRequest(f"Task {task.task_id!r} has {length} instances. --map-index counts from 0.")
    return map_index


def _as_text(fields: dict[str, Any]) -> str:
    blocks = []
    for name, value in fields.items():
        if value not in (None, {}, []):
            text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            blocks.append("\n".join([f"# {name}", *map(common.printable, text.expandtabs(4).splitlines())]))
    return "\n\n".join(blocks)
