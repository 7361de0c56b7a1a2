"""`aioflow serve` in the environment that has Airflow's real providers, which .ci/install-servers makes."""

import contextlib
import json
import os
import subprocess
import textwrap
import time
from pathlib import Path

from support.dag_files import HEAD, write
from support.programs import serving
from support.servers import missing

from aioflow.client import Client

ENVIRONMENT = Path(__file__).parents[2] / ".venv-providers"
HEADS = {
    "airflow": "from airflow.sdk import DAG, Asset, AssetWatcher, task\n",
    "native": "from aioflow import DAG, Asset, AssetWatcher, task\n",
}
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    # Cosmos, dag-factory and dbt all heed this one.
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "DBT_VERSION_CHECK": "false",
    "PYTHONPATH": str(Path(__file__).with_name("loopback_only")),
}


def providers_python():
    if not (ENVIRONMENT / "made-for").exists():
        missing("the providers are not installed: run .ci/install-servers")
    return ENVIRONMENT / "bin" / "python"


def wait_for(condition):
    """The first true value. Only the test's own timeout bounds the wait."""
    while not (value := condition()):
        time.sleep(0.1)
    return value


class Deployment:
    """A folder of DAGs and a home. Its processes get none of the developer's variables, files or accounts."""

    def __init__(self, folder):
        self.python, self.folder = providers_python(), folder
        self.dags, self.home, self.log = folder / "dags", folder / "home", folder / "serve.log"
        self.refused = write(folder / "refused", "")
        (folder / "tmp").mkdir()
        self.environment = OFFLINE | {
            "PATH": f"{self.python.parent}{os.pathsep}{os.defpath}",
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "REFUSED_HOSTS": str(self.refused),
        }

    def connect(self, conn_id, **fields):
        self.environment[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps(fields)

    def write(self, kind, source):
        """The same text serves as an Airflow file and as a native one."""
        write(self.dags / "flow.py", {**HEADS, "airflow2": HEAD}[kind] + textwrap.dedent(source))

    def run_python(self, *arguments):
        argv = [self.python, *map(str, arguments)]
        done = subprocess.run(argv, env=self.environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def serve(self):
        """Gives a client. At the end of the block the server is killed, as by `kill -9`."""
        argv = [self.python, "-m", "aioflow", "serve", self.dags, "--home", self.home, "--port", "0", "--unpause"]
        with (
            serving(argv, self.log, lambda: "http://127.0.0.1" in self.log.read_text(), self.environment),
            Client(home=self.home) as client,
        ):
            assert not client.load_errors(), client.load_errors()
            yield client


def states(run):
    return {task.task_id: task.state for task in run.tasks()}


def logs(run):
    return "\n".join(run.log(task.task_id, map_index=task.map_index) for task in run.tasks() if task.try_number)


def wait_until_deferred(run, *task_ids):
    def are_deferred():
        found = states(run)
        assert "failed" not in found.values(), logs(run)
        return all(found[task_id] == "deferred" for task_id in task_ids)

    wait_for(are_deferred)


def first_run(client, dag_id):
    return client.get_run(dag_id, wait_for(lambda: client.runs(dag_id).items)[0].run_id)
