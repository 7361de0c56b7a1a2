"""With `--warm-start`, a Python process that a test starts is forked from one that has already imported aioflow.

Those imports take longer than most tests. The fork is a child of the test's process, with the descriptors, folder and
environment that `subprocess` was asked for, so signals and exit statuses are real. Any start that a fork could not
stand in for is left alone. Run as a script, this file is the process that is forked. It imports nothing of pytest.
"""

import builtins
import contextlib
import ctypes
import gc
import importlib
import io
import itertools
import marshal
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
import types
import warnings

# Only what the root of the worker processes imports by itself.
_ROOT = [
    "aioflow.engine.execution.workers.child",
    "aioflow.model.templates.jinja",
    "aioflow.operators.python",
    "pendulum",
]
_ENGINE = [
    *_ROOT,
    "aioflow.airflow.dag",
    "aioflow.cli.main",
    "aioflow.cli.run",
    "aioflow.engine.oneshot.single_run",
    "aioflow.loading.loader",
    "anyio._backends._asyncio",
    "croniter",
]
_IMPORTS = {
    "root": _ROOT,
    "engine": _ENGINE,
    "server": [*_ENGINE, "aioflow.web.app", "uvicorn"],
    "dask": ["dask.cli", "distributed.cli.dask_scheduler", "distributed.cli.dask_worker"],
}
# These are read once, by an interpreter as it starts or by Dask as it is imported.
_READ_AT_START = (b"PYTHON", b"LANG", b"LC_", b"LD_", b"TZ", b"DASK_DISTRIBUTED")
_SET_SUBREAPER = 36
_fork_exec = subprocess._fork_exec
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class Template:
    """A handle on a process that forks on request. That process ends when this is closed."""

    def __init__(self, channel, environment):
        self.channel, self.environment = channel, environment
        self._lock, self._owner = threading.Lock(), os.getpid()

    def suits(self, environment):
        return os.getpid() == self._owner and _read_at_start(environment) == self.environment

    def fork(self, descriptors, **request):
        """The fork's first parent exits at once, and for that moment this process adopts orphans."""
        with self._lock:
            _prctl(_SET_SUBREAPER, 1, 0, 0, 0)
            try:
                message = marshal.dumps({"numbers": list(descriptors), **request})
                socket.send_fds(self.channel, [message], list(descriptors.values()))
                return int(self.channel.recv(16))
            finally:
                _prctl(_SET_SUBREAPER, 0, 0, 0, 0)


class Templates(contextlib.ExitStack):
    """Two of each kind take turns, so that a process and the one that replaces it hash strings differently."""

    def __init__(self, python=sys.executable, environment=os.environ):
        super().__init__()
        self._python = python
        self._environment = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        self._turns = {}

    def take(self, kind):
        if kind not in self._turns:
            pair = [self._start(kind) for _ in range(2)]
            for template in pair:
                assert template.channel.recv(16) == b"ready", f"The imports for warm starts failed: {_IMPORTS[kind]}"
            self._turns[kind] = itertools.cycle(pair)
        return next(self._turns[kind])

    def _start(self, kind):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            argv = [self._python, "-P", __file__, str(theirs.fileno()), kind]
            options = {"stdin": subprocess.DEVNULL, "env": self._environment, "cwd": "/"}
            process = self.enter_context(subprocess.Popen(argv, pass_fds=[theirs.fileno()], **options))
        self.callback(process.kill)
        return Template(self.enter_context(ours), _read_at_start(self._environment))


def _kind_of(words):
    match list(itertools.dropwhile(lambda word: word == "-u" or word.startswith("-Wignore::"), words)):
        case ["-c", program, *_] if "workers.child import main" in program:
            return "root"
        # A program that asks what has been imported needs an interpreter of its own.
        case ["-c", program, *_] if "aioflow" in program and "sys.modules" not in program:
            return "engine"
        case ["-m", "aioflow", "serve", *_]:
            return "server"
        case ["-m", "aioflow", *_]:
            return "engine"
        case ["-m", "dask", *_]:
            return "dask"
        case [script, *_] if script.endswith(".py"):
            return "engine"


def intercepting(take, python=sys.executable):
    """What takes the place of `subprocess._fork_exec`. `take` gives a template of a kind, or None."""

    def fork_exec(*given):
        argv, _, _, kept, folder, variables, stdin, _, _, stdout, _, stderr, _, errors, _, is_session, *rest = given
        program, *words = map(os.fsdecode, argv)
        group, gid, groups, uid, umask, before_exec = rest[:6]
        is_plain = (group, umask) == (-1, -1) and not (gid or groups or uid or before_exec)
        environment = dict(os.environb if variables is None else (each.split(b"=", 1) for each in variables))
        template = is_plain and program == str(python) and (kind := _kind_of(words)) and take(kind)
        if not template or not template.suits(environment):
            return _fork_exec(*given)
        descriptors = {number: number if each == -1 else each for number, each in enumerate([stdin, stdout, stderr])}
        descriptors |= {number: number for number in kept if number != errors}
        folder = os.path.abspath(os.fsdecode(folder or "."))
        return template.fork(descriptors, words=words, folder=folder, environment=environment, is_session=is_session)

    return fork_exec


def _serve(channel):
    """It returns only in a fork, with the words of that fork's command."""
    while True:
        message, received, *_ = socket.recv_fds(channel, 2**20, 64)
        if not message:
            os._exit(0)
        reader, writer = os.pipe()
        if not (between := os.fork()):
            between = os.getpid()
            if pid := os.fork():
                os.write(writer, b"%d" % pid)
                os._exit(0)
            while os.getppid() == between:
                time.sleep(0.0005)
            channel.close()
            os.close(reader)
            return _become(received, writer, **marshal.loads(message))
        for descriptor in (*received, writer):
            os.close(descriptor)
        os.waitpid(between, 0)
        # The pipe ends once the fork has its session and its descriptors, as after an exec.
        with open(reader, "rb") as pipe:
            channel.send(pipe.read())


def _become(received, ready, numbers, words, folder, environment, is_session):
    if is_session:
        os.setsid()
    os.close(ready)
    spare = max(*received, *numbers) + 1
    for sources, targets in (received, itertools.count(spare)), (itertools.count(spare), numbers):
        for source, target in zip(sources, targets, strict=False):
            os.dup2(source, target)
            os.close(source)
    os.chdir(folder)
    os.environb.clear()
    os.environb.update(environment)
    is_unbuffered = words[0] == "-u" or bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old, is_direct = getattr(sys, name), bool(is_unbuffered and number)
        binary = open(number, "wb" if number else "rb", 0 if is_direct else -1, closefd=False)  # noqa: SIM115
        by_line = not is_direct and (number == 2 or binary.isatty())
        stream = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_line, is_direct)
        stream.mode = old.mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return words


def _prepare_for_roots():
    """An engine in this fork starts its root from a copy of the fork as it is now. In the copy, it gives the words."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        subprocess._fork_exec = intercepting({"root": Template(ours, _read_at_start(os.environb))}.get)
        return None
    ours.close()
    os.setsid()
    with open(os.devnull, "r+b") as nothing:
        for number in range(3):
            os.dup2(nothing.fileno(), number)
    return _serve(theirs)


def _run(words):
    """As the interpreter does with the same words."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    while words[0] == "-u" or words[0].startswith("-W"):
        if category := words.pop(0).partition("::")[2]:
            warnings.simplefilter("ignore", getattr(builtins, category))
    match words:
        case ["-c", program, *arguments]:
            sys.argv[:] = "-c", *arguments
            sys.path.insert(0, "")
            exec(compile(program, "<string>", "exec"), vars(main))
        case ["-m", module, *arguments]:
            sys.argv[:] = "-m", *arguments
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(module)
        case [script, *_]:
            sys.argv[:] = words
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
            main.__file__ = os.path.abspath(script)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
            exec(compile(main.__loader__.get_data(main.__file__), main.__file__, "exec"), vars(main))


def _main(descriptor, kind):
    gc.disable()
    for name in _IMPORTS[kind]:
        importlib.import_module(name)
    gc.freeze()
    gc.set_threshold(max(20_000, gc.get_threshold()[0]))
    gc.enable()
    channel = socket.socket(fileno=int(descriptor))
    channel.send(b"ready")
    words = _serve(channel)
    if kind == "dask":
        sys.modules["dask.config"].refresh()
    elif kind != "root":
        words = _prepare_for_roots() or words
    _run(words)


if __name__ == "__main__":
    _main(*sys.argv[1:])
