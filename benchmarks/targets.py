"""Real work beside its floors, its peers and its targets: targets.py [ROW[=SIZE] ...] [--rounds N].

Each figure is a median of runs that take turns, in processes of their own. BENCH_SECONDS is how long a steady load
lasts. peers/restate_peer.py says what Restate needs.
"""

import argparse
import statistics

from run import heading, measure, row

OURS, BASIC = "realistic.py", "throughput.py"
RESTATE, DBOS, UNHINGED = (f"peers/{name}_peer.py" for name in ("restate", "dbos", "unhinged"))


def in_turns(rounds, *jobs):
    """For each job, the median of each of its figures."""
    samples = [[measure(*job) for job in jobs] for _ in range(rounds)]
    return [
        {name: statistics.median(each[name] for each in column) for name in column[0] if name != "workload"}
        for column in zip(*samples, strict=True)
    ]


def compare(workload, ours, other, name, target):
    ratio = ours["per_s"] / other["per_s"]
    row(workload, f"{ours['per_s']:,.0f} a second", f"{ratio:.2f} of {name}'s {other['per_s']:,.0f}", target)


def order(rounds, n=500):
    jobs = [(OURS, name, n) for name in ("order", "order_floor", "order_postgres")]
    ours, floor, postgres = in_turns(rounds, *jobs)
    compare(f"order, {n} in flight", ours, floor, "the floor", 0.55)
    compare("order on PostgreSQL", postgres, ours, "SQLite", 0.8)


def order_peers(rounds, n=500):
    """DBOS runs once, since it takes longest and is far behind."""
    ours, restate = in_turns(rounds, (OURS, "order", n), (RESTATE, "order", n))
    compare("order", ours, restate, "Restate", 3)
    compare("order", ours, measure(DBOS, "order", n), "DBOS", 3)


def fan(rounds, n=5000):
    compare(f"fan, {n:,}", *in_turns(rounds, (BASIC, "fan", n), (RESTATE, "fan", n)), "Restate", 5)


def runs(rounds, n=1000):
    compare(f"runs, {n:,}", *in_turns(rounds, (BASIC, "runs", n), (RESTATE, "runs", n)), "Restate", 10)


def chain(rounds, n=1000):
    ours, peer, hold = in_turns(rounds + 2, (BASIC, "chain", n), (UNHINGED, "chain", n), (OURS, "chain_hold", n))
    compare(f"chain, {n:,}", ours, peer, "unhinged", 0.77)
    row("chain: the loop is held", f"{hold['p99_stall_ms']} ms (p99)", f"{hold['stall_ms']} ms at worst", "1 ms")


def http(rounds, n=5000):
    compare(
        f"HTTP waits on {n:,} URLs", *in_turns(rounds, (OURS, "http_waits", n), (OURS, "http_bare")), "aiohttp", 0.3
    )


def bash(rounds, n=600):
    compare(f"Bash, {n:,}", *in_turns(rounds, (OURS, "bash", n), (OURS, "bash_bare", n)), "asyncio", 0.65)


def polling(rounds, n=300_000):
    """It runs once, since parking takes long and the figure is already the worst of thousands."""
    for name, shape in ("polling_stall", "in one mapping"), ("polling_runs_stall", "each in a run"):
        figures = measure(OURS, name, n)
        row(f"Worst stall with {n:,} polling waits", f"{figures['stall_ms']:.0f} ms", shape, "100 ms")


def large(rounds, n=50):
    [figures] = in_turns(rounds, (OURS, "large_result", n))
    kinds = [f"{name.partition('_')[0]} {ms:.0f}" for name, ms in figures.items() if name.endswith("_stall_ms")]
    row(f"Worst stall with a {n} MB result", f"{figures['stall_ms']:.0f} ms", ", ".join(kinds), "150 ms")
    row(f"A {n} MB DataFrame from task to task", f"{figures['frame_ms']:.0f} ms", "", "240 ms")


ROWS = {each.__name__: each for each in (order, order_peers, fan, runs, chain, http, bash, polling, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW[=SIZE]", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    chosen = [word.partition("=")[::2] for word in given.rows or ROWS]
    for name, size in chosen:
        if name not in ROWS or not (size or "1").isdigit():
            parser.error(f"Choose rows from {', '.join(ROWS)}, each with a whole number after = if you like.")
    heading("Workload", "aioflow", "Beside", "Target")
    for name, size in chosen:
        ROWS[name](given.rounds, *([int(size)] if size else []))
