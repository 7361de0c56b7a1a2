"""Runs the workload that the command line names, and prints its figures as one line of JSON."""

import asyncio
import json
import sys


def main(*workloads):
    named = {workload.__name__: workload for workload in workloads}
    if sys.argv[1:] == ["--list"]:
        print(json.dumps(list(named)))
        return
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in named:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(named)} [N]")
    figures = asyncio.run(named[sys.argv[1]](*map(int, sys.argv[2:])))
    print(json.dumps({"workload": sys.argv[1], **figures}))
