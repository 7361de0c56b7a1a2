"""Runs Spark applications with `spark-submit`."""

import asyncio
import os
import re
import shlex
import shutil
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from aioflow.connections.http import HttpError, request
from aioflow.exceptions import AirflowException, InvalidRequest
from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import extras
from aioflow.model.host import current_host, dual
from aioflow.model.process import run_process
from aioflow.model.settings.connection import Connection
from aioflow.secrets import masking as secrets

# Whoever may edit a connection must not be able to name any program.
_BINARIES = ("spark-submit", "spark2-submit", "spark3-submit")
_FLAGS = (
    *("properties_file", "files", "py_files", "archives", "driver_class_path", "jars", "packages", "exclude_packages"),
    *("repositories", "num_executors", "total_executor_cores", "executor_cores", "executor_memory", "driver_memory"),
    *("keytab", "proxy_user", "name"),
)
_REMOTE_ID = {
    "yarn": re.compile(r"\b(application_\d+_\d+)"),
    "k8s": re.compile(r"(?:pod name: |submission ID [\w.-]+:)([a-z0-9][a-z0-9.-]*)"),
    "spark": re.compile(r"\b(driver-\d+-\d+)"),
}
_POD_CONTAINER = re.compile(r"\bcontainer name: (\S+)", re.IGNORECASE)
_POD_EXIT_CODE = re.compile(r"\bexit code: (\d+)", re.IGNORECASE)
_POD_NOT_AWAITED = re.compile(r"\bDeployed Spark application .* into Kubernetes")
_DRIVER_ENDS = ("FINISHED", "FAILED", "KILLED", "ERROR")
_MOST_MISSED_STATES = 60
_KILL_TIMEOUT = 30


@dataclass(eq=False)
class SparkSubmitHook(BaseHook):
    """Runs `spark-submit`, from `PATH`, from `SPARK_HOME` or from beside Python.

    The connection names the master: `{"conn_type": "spark", "host": "local[*]"}`, `spark://master:7077`,
    `spark://yarn?deploy-mode=cluster&queue=etl`, or a host such as `k8s://https://api:443`. With `conn_id=None`,
    Spark's own configuration does. A standalone master is asked at the extras `rest-scheme` and `rest-port` (6066).

    Cluster mode needs Spark's `INFO` logging, since the driver's id is read from the output. After a `kill -9` such a
    driver runs on. Other users of the machine can see a command line, so keep secrets in a `properties_file`. The tests
    run real Spark in local mode only.
    """

    conn_name_attr = "conn_id"
    default_conn_name = "spark_default"
    conn_type = "spark"

    conf: Mapping[str, Any] | None = None
    conn_id: str | None = default_conn_name
    _: KW_ONLY
    files: str | Sequence[str] | None = None
    py_files: str | Sequence[str] | None = None
    archives: str | Sequence[str] | None = None
    driver_class_path: str | None = None
    jars: str | Sequence[str] | None = None
    java_class: str | None = None
    packages: str | Sequence[str] | None = None
    exclude_packages: str | Sequence[str] | None = None
    repositories: str | Sequence[str] | None = None
    total_executor_cores: int | None = None
    executor_cores: int | None = None
    executor_memory: str | None = None
    driver_memory: str | None = None
    keytab: str | None = None
    principal: str | None = None
    proxy_user: str | None = None
    name: str | None = None
    num_executors: int | None = None
    status_poll_interval: float = 1
    application_args: Sequence[Any] | None = None
    env_vars: Mapping[str, Any] | None = None
    verbose: bool = False
    spark_binary: str | None = None
    properties_file: str | None = None
    yarn_queue: str | None = None
    deploy_mode: str | None = None
    use_krb5ccache: bool = False

    @dual
    async def submit(self, application: str) -> None:
        """Run the application to its end. Cancelling ends it, on the cluster too."""
        await _Submission(self).run(str(application))


class _Submission:
    def __init__(self, hook: SparkSubmitHook) -> None:
        self.hook = hook
        self.conf = dict(hook.conf or {})
        connection = hook.get_connection(hook.conn_id) if hook.conn_id else Connection()
        self.extra = extras(connection, "spark")
        self.master = _master(connection) or str(self.conf.get("spark.master", ""))
        self.manager = re.split(r"[:\[-]", self.master)[0]
        self.deploy_mode = hook.deploy_mode or self.extra.get("deploy-mode") or self.conf.get("spark.submit.deployMode")
        self.detached = self.deploy_mode == "cluster" and self.manager in _REMOTE_ID
        self.variables = {name: str(value) for name, value in (hook.env_vars or {}).items()}
        self.binary = self._find_binary()
        self.remote_id: str | None = None
        self.container = ""
        self.exit_codes: dict[str, int | None] = {}
        self.awaits_pod = self.detached and self.manager == "k8s"
        if str(self.conf.get("spark.kubernetes.submission.waitAppCompletion")).lower() == "false":
            self.awaits_pod = False
        self.tail: deque[str] = deque(maxlen=5)
        self._complete_conf()

    def _find_binary(self) -> str:
        name = self.hook.spark_binary or self.extra.get("spark-binary", _BINARIES[0])
        if not self.hook.spark_binary and name not in _BINARIES:
            raise InvalidRequest(f"The connection's spark-binary is {name!r}. Use one of {', '.join(_BINARIES)}.")
        if "spark-home" in self.extra:
            raise InvalidRequest("The connection's spark-home is not supported. Set SPARK_HOME instead.")
        folders = os.get_exec_path()
        if home := os.environ.get("SPARK_HOME"):
            folders.append(os.path.join(home, "bin"))
        own_scripts = os.path.dirname(sys.executable)
        found = shutil.which(name, path=os.pathsep.join([*folders, own_scripts]))
        if found is None:
            raise AirflowException(
                f"{name} was not found. Put Spark's bin on PATH, or install aioflow's 'spark' extra."
            )
        self.env = {**os.environ, **self.variables}
        if os.path.dirname(found) == own_scripts:
            # pyspark's launcher finds Spark through the first python3 on PATH, even if no environment is active.
            self.env["PATH"] = os.pathsep.join([own_scripts, *os.get_exec_path(self.env)])
        return found

    def _complete_conf(self) -> None:
        prefix = {"yarn": "spark.yarn.appMasterEnv", "k8s": "spark.kubernetes.driverEnv"}.get(self.manager)
        if prefix:
            self.conf |= {f"{prefix}.{name}": value for name, value in self.variables.items()}
        elif self.variables and self.detached:
            raise InvalidRequest("env_vars cannot reach a driver on a standalone cluster. Use application_args.")
        if self.manager == "k8s" and "namespace" in self.extra:
            self.conf.setdefault("spark.kubernetes.namespace", self.extra["namespace"])
        if self.hook.use_krb5ccache:
            self.conf["spark.kerberos.renewal.credentials"] = "ccache"
        if "keytab" in self.extra and not self.hook.keytab:
            raise InvalidRequest("A keytab inside the connection is not supported. Give its file's path as keytab.")

    def command(self, application: str) -> list[str]:
        if not application or application.startswith("-"):
            raise InvalidRequest(f"application is {application!r}. Give the path or URL of a .py or .jar file.")
        hook = self.hook
        if isinstance(hook.application_args, str):
            raise InvalidRequest("application_args is one string. Give a list, with an item for each argument.")
        options = {name.replace("_", "-"): getattr(hook, name) for name in _FLAGS} | {
            "master": self.master,
            "deploy-mode": self.deploy_mode,
            "class": hook.java_class,
            "principal": hook.principal or self.extra.get("principal"),
            "queue": hook.yarn_queue or self.extra.get("queue"),
        }
        argv = [self.binary, *self._conf_arguments()]
        for name, value in options.items():
            if value:
                argv += [f"--{name}", ",".join(value) if isinstance(value, list | tuple) else str(value)]
        return [*argv, *["--verbose"] * hook.verbose, application, *map(str, hook.application_args or ())]

    def _conf_arguments(self) -> list[str]:
        return [word for name, value in self.conf.items() for word in ("--conf", f"{name}={value}")]

    async def run(self, application: str) -> None:
        argv = self.command(application)
        _register_secrets(argv)
        self.hook.log.info("Running %s", shlex.join(argv))
        try:
            status = await self._call(argv, self._read) or self._pod_exit_code()
            if status:
                raise AirflowException(f"Spark ended with status {status}. Its last lines:\n" + "\n".join(self.tail))
            if self.detached and self.manager == "spark":
                await self._follow_driver()
        except asyncio.CancelledError:
            if self.remote_id:
                await self._kill(self.remote_id)
            raise

    async def _call(self, argv: list[str], on_line: Callable[[str], None]) -> int:
        return await run_process(argv, env=self.env, cwd=None, on_line=on_line)

    def _log_line(self, line: str) -> None:
        self.hook.log.info("%s", line)

    def _read(self, line: str) -> None:
        self._log_line(line)
        self.tail.append(line[:500])
        if not self.detached:
            return
        if not self.remote_id and (match := _REMOTE_ID[self.manager].search(line)):
            self.remote_id = match[1]
        if not self.awaits_pod:
            return
        if match := _POD_CONTAINER.search(line):
            self.container = match[1]
            self.exit_codes.setdefault(self.container, None)
        elif match := _POD_EXIT_CODE.search(line):
            self.exit_codes[self.container] = int(match[1])
        elif _POD_NOT_AWAITED.search(line):
            self.awaits_pod = False

    def _pod_exit_code(self) -> int:
        """On Kubernetes, spark-submit succeeds whatever becomes of the driver."""
        if not self.awaits_pod:
            return 0
        driver = self.conf.get("spark.kubernetes.driver.podTemplateContainerName", "spark-kubernetes-driver")
        # A pod template may rename the driver's container. Then none can be passed over as a sidecar.
        codes = [self.exit_codes[driver]] if driver in self.exit_codes else list(self.exit_codes.values())
        if not any(codes) and (not codes or None in codes):
            raise AirflowException(
                "spark-submit did not report the driver's exit code. Either its pod was deleted before it ended, "
                "as when a node is drained, or Spark's INFO logging is off and must be turned on."
            )
        return next(filter(None, codes), 0)

    async def _ask_master(self, method: str, action: str) -> dict[str, Any]:
        """A standalone master's REST API. `spark-submit --status` starts a JVM, and by default prints nothing."""
        scheme, port = self.extra.get("rest-scheme", "http"), self.extra.get("rest-port", 6066)
        problem: object = None
        # Of several masters, only the leader knows the driver.
        for master in self.master.removeprefix("spark://").split(","):
            url = f"{scheme}://{master.rsplit(':', 1)[0]}:{port}/v1/submissions/{action}/{self.remote_id}"
            try:
                reply: dict[str, Any] = (await request(method, url, timeout=_KILL_TIMEOUT)).json()
            except (HttpError, ValueError) as error:
                problem = error
                continue
            if reply.get("success"):
                return reply
            problem = reply.get("message")
        raise AirflowException(f"No Spark master answers for {self.remote_id} on port {port}: {problem}")

    async def _follow_driver(self) -> None:
        """On a standalone cluster, spark-submit ends as soon as the driver is accepted."""
        if self.remote_id is None:
            raise AirflowException("spark-submit did not log the driver's id, so the job's end cannot be seen.")
        host = current_host()
        sleep = asyncio.sleep if host is None else host.sleep
        state, missed = None, 0
        while state not in _DRIVER_ENDS:
            await sleep(self.hook.status_poll_interval)
            try:
                state, missed = (await self._ask_master("GET", "status")).get("driverState"), 0
            except AirflowException as error:
                missed += 1
                if missed == _MOST_MISSED_STATES:
                    raise AirflowException(
                        f"{error} The driver may still be running. "
                        "Check spark.master.rest.enabled and the connection's rest-port."
                    ) from None
        if state != "FINISHED":
            raise AirflowException(f"The Spark driver {self.remote_id} ended as {state}.")

    async def _kill(self, remote_id: str) -> None:
        self.hook.log.info("Stopping %s on the cluster", remote_id)
        try:
            async with asyncio.timeout(_KILL_TIMEOUT):
                if self.manager == "spark":
                    await self._ask_master("POST", "kill")
                elif status := await self._call(self._kill_command(remote_id), self._log_line):
                    raise AirflowException(f"The command ended with status {status}.")
        except (OSError, AirflowException) as error:
            self.hook.log.error("%s may still be running: %r", remote_id, error)

    def _kill_command(self, remote_id: str) -> list[str]:
        if self.manager == "yarn":
            return ["yarn", "application", "-kill", remote_id]
        namespace = self.conf.get("spark.kubernetes.namespace")
        pod = f"{namespace}:{remote_id}" if namespace else remote_id
        return [self.binary, "--master", self.master, *self._conf_arguments(), "--kill", pod]


def _master(connection: Connection) -> str:
    host, port = connection.host or "", connection.port
    if not host:
        return "yarn" if connection.conn_type == "yarn" else ""
    if "://" not in host and (port or connection.conn_type == "k8s"):
        host = f"{'k8s' if connection.conn_type == 'k8s' else 'spark'}://{host}"
    elif connection.conn_type == "k8s" and not host.startswith("k8s:"):
        host = f"k8s://{host}"
    return f"{host}:{port}" if port else host


def _register_secrets(argv: list[str]) -> None:
    """Spark repeats its arguments in its own output, so masking only our line would not do."""
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if re.search(r"(secret|password|token|secret.key)$", name, re.IGNORECASE) and (equals or name[0] == "-"):
            secrets.register(value if equals else following)
