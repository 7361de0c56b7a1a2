"""The rules of `aioflow.core` with no engine, store or loop. The test says when each try starts and how it ends."""

from itertools import pairwise

from aioflow import DAG, task
from aioflow.core.admission import UNLIMITED, Admission
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Plan
from aioflow.core.rebuild import rebuild
from aioflow.core.records import MAPPED, Changes, LiveTask, MappedTask
from aioflow.core.transitions import Shell, Transitions
from aioflow.model.values import codec

_STORED = ("state", "try_number", "started_at", "ended_at", "facts", "xcom")


def step(task_id, **options):
    """A task to call or expand. Its code never runs."""
    return task(lambda item=None: None, task_id=task_id, **options)


def dag_of(*chains, dag_id="d", dag_options=None, **options):
    """`dag_of("a b", "a c", b={"retries": 1})` has b and c below a."""
    with DAG(dag_id, **dag_options or {}) as dag:
        for names in map(str.split, chains):
            for name in names:
                if name not in dag.task_dict:
                    step(name, **options.get(name, {}))()
            for above, below in pairwise(names):
                dag.get_task(above) >> dag.get_task(below)
    return dag


def name_of(task):
    return task.task_id if task.index < 0 else f"{task.task_id}[{task.index}]"


def states(run):
    """Of the instances that have a state."""
    return {name_of(task): task.state for task in run.instances() if task.state not in ("", MAPPED)}


class Rules:
    def __init__(self, parallelism=UNLIMITED):
        self.admission = Admission(parallelism)
        self.retries = []
        self.ended = []
        shell = Shell(
            retry_at=lambda task, when: self.retries.append((name_of(task), when)),
            stop_attempt=self._release,
            rebuild=self.rebuild,
            run_ended=self.ended.append,
        )
        self.transitions = Transitions(self.admission, shell)
        # A start time of 0 means that a task has not started.
        self.transitions.now = 1000.0
        self.running = []
        self._runs = 0
        self._rows = {}

    def plan(self, dag):
        self.admission.resize(self.admission.limit("dag", dag.dag_id), dag.max_active_tasks or UNLIMITED)
        return Plan(dag, self.admission.slot_requests_of)

    def trigger(self, dag):
        self._runs += 1
        run = LiveRun(self._runs, self.plan(dag).on(0), dag.dag_id, f"r{self._runs}", 0, 0)
        self.transitions.start_run(run)
        return run

    def rebuild(self, run, dag=None, added=()):
        rebuild(self.transitions, run, run.plan if dag is None else self.plan(dag).on(0), added)

    def start(self, most=UNLIMITED):
        """Start what may start, and give the names in order."""
        self.transitions.mappings.do_jobs(UNLIMITED)
        admitted = self.admission.admit(most)
        for each in admitted:
            if each.mapped_task is not None:
                self.transitions.mappings.dequeued(each.mapped_task.progress, each)
            self.transitions.start_try(each)
            each.attempt = each.slot_requests
        self.running += admitted
        return list(map(name_of, admitted))

    def end(self, name, state="success", result=None, **facts):
        """End the oldest running try of that name. A failure uses a retry if it has one."""
        ending = self.take(name)
        if result is not None:
            ending.xcom = {"return_value": codec.encode(result)}
        if facts:
            ending.facts = ending.facts._replace(**facts)
        if state == "failed":
            self.transitions.fail_try(ending, "boom", retryable=True)
        else:
            self.transitions.finish(ending, state)
        return ending

    def take(self, name):
        """A running task whose attempt has just returned."""
        found = next(each for each in self.running if name_of(each) == name)
        self._release(found)
        return found

    def finish(self, failing=(), results=None):
        """Run all that can run, and give the names in the order of their starts."""
        started = []
        while True:
            started += self.start()
            if not self.running:
                return started
            name = name_of(self.running[0])
            self.end(name, "failed" if name in failing else "success", (results or {}).get(name))

    def commit(self):
        """Keep what a store would of the changed tasks, and give the changes."""
        changes, self.transitions.changes = self.transitions.changes, Changes()
        for each in changes.tasks:
            each.dirty = False
            self._rows[each.run.key, each.task_id, each.index] = {name: getattr(each, name) for name in _STORED}
        for each in changes.tasks:
            if each.mapped_task is not None and each.state == "success":
                each.mapped_task.pack(each)
        return changes

    def recovered(self, run):
        """New rules, as after a crash, and the run as they rebuild it from what has been committed."""
        rules = Rules()
        rules.transitions.now = self.transitions.now
        copy = LiveRun(run.key, rules.plan(run.plan.dag).on(0), run.dag_id, run.run_id, 0, 0)
        copy.state, copy.facts, copy.started_at = run.state, run.facts, run.started_at
        for (key, task_id, index), row in self._rows.items():
            if key == run.key:
                record = MappedTask(copy, task_id) if row["state"] == MAPPED else LiveTask(copy, task_id, index)
                for name, value in row.items():
                    setattr(record, name, value)
                copy.detach([record])
        rules.rebuild(copy)
        return rules, copy

    def _release(self, task):
        self.running.remove(task)
        self.admission.release(task.attempt)
        task.attempt = None
        task.run.unpin()
