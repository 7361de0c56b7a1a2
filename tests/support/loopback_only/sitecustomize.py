"""On PYTHONPATH, this makes Python refuse any host but loopback, and note the attempt in the file $REFUSED_HOSTS."""

import gc
import os
import sys


def refuse_other_hosts(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(REFUSED or os.environ["REFUSED_HOSTS"], "a") as file:
            print(host, file=file)
        raise OSError(f"The tests reach only loopback, and not {host}.")


# A warm start gets its variables only after this import.
REFUSED = os.environ.get("REFUSED_HOSTS")
sys.addaudithook(refuse_other_hosts)
# The collector would take a fifth of the time that providers need for their imports.
gc.set_threshold(100_000)
