"""Running a shell command as a task."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Container, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from aioflow.exceptions import AirflowException, AirflowSkipException
from aioflow.model.calling import CallsPython
from aioflow.model.host import Host, dual, is_async, overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.process import describe_exit, run_process
from aioflow.model.runtime.context import Context, context_variables, instance_of
from aioflow.model.runtime.invoke import awaitable, call, then
from aioflow.model.runtime.pending import without_blocking
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.task_log import write_lines
from aioflow.model.templates.rendering import render_value, shown

# Linux refuses a single argument of 128 KiB.
_LONGEST_ARGUMENT = 100_000


class BashOperator(BaseOperator):
    """Run `bash_command`. The last line of its output is the task's result, and exit status 99 skips the task.

    `env` replaces the environment, unless `append_env` is set. Without `cwd` it runs in an empty folder, which is then
    removed. Once the process uses three quarters of its open files, further commands wait for their turn.

    The task waits for background work that holds its output, and then ends all that the command started, so it cannot
    leave a daemon. A timeout or a cancel sends SIGTERM, and SIGKILL 3 s later.
    """

    template_fields: Sequence[str] = ("bash_command", "env", "cwd")
    template_ext: Sequence[str] = (".sh", ".bash")
    template_guards = {"bash_command": "shell"}
    template_fields_renderers = {"bash_command": "bash", "env": "json"}

    def __init__(
        self,
        *,
        bash_command: Any,
        env: Mapping[str, Any] | None = None,
        append_env: bool = False,
        output_encoding: str = "utf-8",
        skip_on_exit_code: int | Container[int] | None = 99,
        skip_exit_code: int | None = None,
        cwd: Any = None,
        output_processor: Callable[[str], Any] | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command = bash_command
        self.env = env
        self.append_env = append_env
        self.output_encoding = output_encoding
        self.skip_on_exit_code = exit_codes(skip_on_exit_code if skip_exit_code is None else skip_exit_code)
        self.cwd = cwd
        self.output_processor = output_processor

    def get_env(self, context: Context) -> dict[str, str]:
        return command_environment(instance_of(context), self.env, inherit=self.env is None or self.append_env)

    @overridable
    async def execute(self, context: Context) -> Any:
        ti = instance_of(context)
        status, last_line = await run_bash(ti, self.bash_command, self.get_env(context), self.cwd, self.output_encoding)
        check_exit("The command", status, self.skip_on_exit_code, last_line)
        return last_line if self.output_processor is None else await call(ti, self.output_processor, last_line)


class DecoratedBashOperator(BashOperator, CallsPython):
    """`@task.bash`: the function returns the command, which is then rendered and run."""

    template_fields: Sequence[str] = (*CallsPython.template_fields, "env", "cwd")
    # Arguments such as "deploy.sh" are not templates to load. Only the command may be one.
    template_ext: Sequence[str] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(bash_command=None, **kwargs)

    @classmethod
    def instances_run_async(cls, arguments: Mapping[str, Any]) -> bool:
        return is_async(arguments.get("python_callable"))

    @awaitable
    def execute(self, context: Any) -> Any:
        return then(self.call_python(context), partial(self._run, context))

    @dual
    async def _run(self, context: Context, command: Any) -> Any:
        if not isinstance(command, str) or not command.strip():
            raise AirflowException(f"{self.signature.name} returned {command!r}. With @task.bash, return the command.")
        ti = instance_of(context)
        # Rendering would undo the function's own quoting of such text.
        ti.refuse_untrusted_template("The command", command)
        self.template_ext = BashOperator.template_ext
        render = partial(render_value, command, ti, task=self, field="bash_command")
        self.bash_command = await without_blocking(ti.host, render)
        ti.show("rendered", {**(ti.shown or {}).get("rendered", {}), "bash_command": shown(self.bash_command)})
        return await super().execute(context)


def exit_codes(codes: int | Container[int] | None) -> Container[int]:
    return [codes] if isinstance(codes, int) else codes or []


def check_exit(what: str, status: int, skipping: Container[int], last_line: str) -> None:
    if status in skipping:
        raise AirflowSkipException(f"{what} {describe_exit(status)}.")
    if status:
        said = f" Its last line was: {shown(last_line)}" if last_line else ""
        raise AirflowException(f"{what} {describe_exit(status)}.{said}")


def command_environment(ti: TaskInstance, env: Mapping[str, Any] | None, inherit: bool) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise AirflowException(
            f"The environment of task {ti.task_id!r} is {type(env).__name__}, not a dict. "
            "To make a dict with one template, set render_template_as_native_obj=True on the DAG."
        )
    # XCom and native rendering give numbers too.
    given = {name: "" if value is None else str(value) for name, value in (env or {}).items()}
    return {**(os.environ if inherit else {}), **given, **context_variables(ti)}


@asynccontextmanager
async def scratch_folder(host: Host) -> AsyncIterator[str]:
    """A private folder that is removed afterwards, off the loop unless it is empty."""
    folder = tempfile.TemporaryDirectory(prefix="aioflow-", ignore_cleanup_errors=True)
    try:
        yield folder.name
    finally:
        with suppress(OSError):
            os.rmdir(folder.name)
        if os.path.exists(folder.name):
            await host.to_thread(folder.cleanup)
        else:
            folder.cleanup()


async def run_logged(ti: TaskInstance, argv: Sequence[str], **options: Any) -> tuple[int, str]:
    """Run a program with its output going to the try's log. Gives its status and its last line."""
    last_line = ""

    def on_line(line: str) -> None:
        nonlocal last_line
        last_line = line.rstrip()
        write_lines(ti, last_line)

    status = await run_process(argv, on_line=on_line, **options)
    return status, last_line


async def run_bash(
    ti: TaskInstance, command: Any, env: Mapping[str, str], cwd: Any = None, encoding: str = "utf-8"
) -> tuple[int, str]:
    """Run a command in `cwd`, or else in an empty folder of its own. Gives its status and its last line."""
    if not isinstance(command, str):
        raise AirflowException(
            f"The command of task {ti.task_id!r} is {type(command).__name__}, not text. "
            "If native rendering turned it into that, wrap it in literal()."
        )
    if cwd is not None and not os.path.isdir(cwd):
        raise AirflowException(f"The cwd of task {ti.task_id!r}, {cwd}, is not a folder. Create it, or leave cwd out.")
    bash = shutil.which("bash")
    if bash is None:
        raise AirflowException("There is no bash on the PATH. Install it.")
    write_lines(ti, f"Running: {command}")
    async with AsyncExitStack() as folders:
        cwd = cwd or await folders.enter_async_context(scratch_folder(ti.host))
        argv = [bash, "-c", command]
        if len(script := os.fsencode(command)) > _LONGEST_ARGUMENT:
            path = Path(await folders.enter_async_context(scratch_folder(ti.host)), "command.sh")
            path.write_bytes(script)
            argv = [bash, str(path)]
        return await run_logged(ti, argv, env=env, cwd=cwd, encoding=encoding)
