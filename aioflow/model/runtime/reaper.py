"""The small process that starts commands and ends their trees. It runs as a script, on the standard library alone.

Each running command has a keeper, which adopts the command's orphans and so loses sight of no descendant.
The keeper holds a socket to the engine. When that closes, for whatever reason, the tree is killed.
Forking Python costs more than a short command does, so a keeper whose tree is gone takes the next command.
"""

import contextlib
import functools
import marshal
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable

NUMBER = struct.Struct("q")
_DESCRIPTORS = 4
RELEASE = b"."
# What is still running when the output closes may be about to end by itself.
_LINGER = 0.2
_IDLE_SECONDS = 10
# Each costs an open file here. Further keepers serve one command.
_MOST_KEPT = 32
_PR_SET_CHILD_SUBREAPER = 36


@functools.cache
def subreaper_switch() -> Callable[[], object]:
    """A function that makes the calling process the parent of its descendants' orphans, where Linux offers that."""
    if sys.platform != "linux":
        return lambda: None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def descendants(*spare: int) -> list[int]:
    """The processes below this one, parents first, without `spare` and what is below it."""
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit() and int(name) not in spare:
            try:
                with open(f"/proc/{name}/stat", "rb") as stat:
                    children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(name))
            except (OSError, IndexError):
                continue
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def send_signal(pids: list[int], number: int) -> bool:
    """Whether any of them could be signalled."""
    reached = False
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue
        reached = True
    return reached


def receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        chunk = link.recv(size - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return data


def _program(name: bytes, path: bytes) -> bytes:
    places = [] if b"/" in name else [os.path.join(folder, name) for folder in path.split(b":")]
    return next((place for place in places if os.path.isfile(place) and os.access(place, os.X_OK)), name)


class _Keeper:
    """For one command."""

    def __init__(self, link: socket.socket, streams: list[int], wakeup: int) -> None:
        self.link = link
        self.wakeup = wakeup
        self.status: int | None = None
        self.abandoned = False
        self.asked_to_stop = False
        self.released = False
        try:
            argv, env, cwd, path, self.grace = marshal.loads(receive(link, *NUMBER.unpack(receive(link, 8))))
            os.chdir(cwd)
            stdin, stdout, stderr = streams
            command = subprocess.Popen(
                argv,
                executable=_program(argv[0], path),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=env,
                start_new_session=True,
            )
        finally:
            os.chdir("/")
            for fd in streams:
                os.close(fd)
        # Otherwise `subprocess` would later wait for it too.
        command.returncode = 0
        self.pid = command.pid

    def tell(self, number: int) -> None:
        try:
            self.link.sendall(NUMBER.pack(number))
        except OSError:
            self.abandoned = True

    def tree_is_gone(self) -> bool:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return True
        return False

    def pause(self, seconds: float | None) -> None:
        """Wait until a child ends or the engine sends a message."""
        poll = select.poll()
        poll.register(self.wakeup, select.POLLIN)
        if not self.abandoned:
            poll.register(self.link, select.POLLIN)
        for fd, _ in poll.poll(None if seconds is None else seconds * 1000):
            try:
                data = os.read(fd, 4096)
            except OSError:
                data = b""
            if fd != self.wakeup:
                self.released |= RELEASE in data
                self.asked_to_stop |= data != RELEASE
                self.abandoned = not data

    def allow(self, seconds: float) -> bool:
        """Give the tree time to end, and say whether it did."""
        deadline = time.monotonic() + seconds
        while not self.tree_is_gone():
            left = deadline - time.monotonic()
            if left <= 0 or self.abandoned:
                return False
            self.pause(left)
        return True

    def signal_tree(self, number: int) -> bool:
        return send_signal(descendants() or [-self.pid], number)

    def keep(self) -> int:
        """Gives the command's status, once its tree has ended."""
        self.tell(self.pid)
        while not (self.tree_is_gone() or self.status is not None or self.asked_to_stop or self.abandoned):
            self.pause(None)
        # Outside Linux, background work is no child of ours, so only the output tells of it.
        while not (self.released or self.asked_to_stop or self.abandoned):
            self.pause(None)
        if not self.allow(0 if self.asked_to_stop else _LINGER):
            if not self.abandoned:
                self.signal_tree(signal.SIGTERM)
            if not self.allow(self.grace):
                # A process may fork between our scan and our signal. One that belongs to another user is out of reach.
                deadline = time.monotonic() + 10
                while not self.tree_is_gone() and self.signal_tree(signal.SIGKILL) and time.monotonic() < deadline:
                    self.pause(0.05)
        if sys.platform != "linux":
            send_signal([-self.pid], signal.SIGKILL)
        return -signal.SIGKILL if self.status is None else self.status


def _keep_commands(reaper: socket.socket) -> None:
    # A service manager signals every process at once, and the tree must not outlive its keeper.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    wakeup, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    is_clean = True
    while is_clean and (descriptors := socket.recv_fds(reaper, 1, _DESCRIPTORS)[1]):
        with socket.socket(fileno=descriptors[0]) as link:
            try:
                keeper = _Keeper(link, descriptors[1:], wakeup)
            except OSError as error:
                last_word = -(error.errno or 1)
            else:
                last_word, is_clean = keeper.keep(), keeper.tree_is_gone()
            # Before the engine hears of the end, so that its next command finds this keeper free.
            with contextlib.suppress(OSError):
                reaper.send(b"+" * is_clean)
            with contextlib.suppress(OSError):
                link.sendall(NUMBER.pack(last_word))


class _Keepers:
    """A keeper ends when its socket here is closed, once its command has."""

    def __init__(self) -> None:
        self.adopt_orphans = subreaper_switch()
        self.poll = select.poll()
        self.sockets: dict[int, socket.socket] = {}
        # Since when, the latest last.
        self.idle: dict[int, float] = {}

    def give(self, descriptors: list[int]) -> None:
        while self.idle:
            fd, _ = self.idle.popitem()
            try:
                socket.send_fds(self.sockets[fd], [b"+"], descriptors)
                return
            except OSError:
                self.dismiss(fd)
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            socket.send_fds(ours, [b"+"], descriptors)
            if os.fork() == 0:
                try:
                    os.dup2(1, 0)
                    for fd in (*descriptors, *self.sockets, ours.fileno()):
                        os.close(fd)
                    self.adopt_orphans()
                    _keep_commands(theirs)
                finally:
                    os._exit(0)
            on_error.pop_all()
        self.sockets[ours.fileno()] = ours
        self.poll.register(ours, select.POLLIN)
        if len(self.sockets) > _MOST_KEPT:
            self.dismiss(ours.fileno())

    def hear(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            if self.sockets[fd].recv(1):
                self.idle[fd] = time.monotonic()
                return
        self.dismiss(fd)

    def dismiss(self, fd: int) -> None:
        self.poll.unregister(fd)
        self.idle.pop(fd, None)
        self.sockets.pop(fd).close()

    def serve(self, requests: socket.socket) -> None:
        self.poll.register(requests, select.POLLIN)
        while True:
            ready = {fd for fd, _ in self.poll.poll(_IDLE_SECONDS * 1000 if self.idle else None)}
            for fd in ready & self.sockets.keys():
                self.hear(fd)
            if requests.fileno() in ready:
                message, descriptors, _, _ = socket.recv_fds(requests, 1, _DESCRIPTORS)
                if not message:
                    return
                try:
                    self.give(descriptors)
                except OSError as error:
                    with contextlib.suppress(OSError):
                        os.write(descriptors[0], NUMBER.pack(-(error.errno or 1)))
                for fd in descriptors:
                    os.close(fd)
            while self.idle and self.idle[oldest := next(iter(self.idle))] <= time.monotonic() - _IDLE_SECONDS:
                self.dismiss(oldest)


def _serve() -> None:
    os.chdir("/")
    os.closerange(3, 2**16)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Commands would inherit these from the host.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    _Keepers().serve(socket.socket(fileno=0))


if __name__ == "__main__":
    _serve()
