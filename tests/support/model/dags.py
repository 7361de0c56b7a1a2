"""A random DAG for each seed, in several versions, with a plain description that the checks read."""

import random
from dataclasses import dataclass, field

from aioflow import DAG, Limit, TriggerRule, task, task_group
from aioflow.operators import EmptyOperator, HITLEntryOperator
from aioflow.sensors import MessageSensor, SignalSensor

DAG_ID = "random"
SIGNALS = ("go0", "go1")
MESSAGES = ("m0", "m1")
RULES = ["all_success"] * 14 + [rule.value for rule in TriggerRule if rule not in ("all_done_setup_success", "always")]
KINDS = ["plain"] * 4 + ["literal", "fed", "fed", "group", "group", "loop", "loop", "bracket", "bracket"]
KINDS += ["branch", "signal", "poke", "empty", "input"]
# A renamed task's id gets one of these endings. With the first, each of its two names says `was=` of the other.
CARRIED, UNRELATED = "_moved", "_other"
PACE, PACE_STARTS = Limit("pace", rate="3/m"), 3
# Each with the key that a call has under it.
TASK_LIMITS = {
    Limit("each_run", key="{{ run_id }}", slots=1): lambda call: call.of.run_id,
    Limit("each_index", key=lambda ti: ti.map_index, slots=1): lambda call: call.of.index,
    Limit("shared", slots=2): lambda call: None,
    PACE: lambda call: None,
}
RUN_LIMITS = [Limit("pairs", key=lambda run_id: run_id in ("a", "b"), slots=1), Limit("runs", slots=2)]


@dataclass(frozen=True)
class Version:
    without: str = ""
    renamed: str = ""
    longer_groups: bool = False
    timeout: bool = True


@dataclass
class Step:
    """One declared task. A rename with `was=` does not change its `name`."""

    name: str
    kind: str
    task_id: str = ""
    rule: str = "all_success"
    upstream: set[str] = field(default_factory=set)
    inputs: dict[str, str] = field(default_factory=dict)
    """The names and task ids of the steps whose results it takes as arguments."""
    mapping: str = ""
    source: str = ""
    """The step whose result it is mapped over."""
    loop: str = ""
    bracket: str = ""
    """What the names of a setup, its work and its teardown begin with."""
    options: dict = field(default_factory=dict)
    failures: int = 0
    skips: bool = False
    asks: bool = False
    backs_off: bool = False
    keeps_state: bool = False
    seconds: int = 0
    dying_turns: int = 0
    dying_seconds: int = 0
    has_undo: bool = False
    awaits: list[str] = field(default_factory=list)
    """The names of the messages that it takes."""


def name_of(task_id):
    return task_id.replace(CARRIED, "")


class Graph:
    """One version of a seed's DAG. Each choice is drawn from the seed and a name, so versions agree on the rest."""

    def __init__(self, seed, world, version):
        self.seed, self.world, self.version = seed, world, version
        self.steps: dict[str, Step] = {}
        self.gates: dict[str, str] = {}
        self.fixed_rounds: dict[str, int] = {}
        """Of the loops that have no `until`."""
        self._results = {}
        rng = random.Random(seed)
        self.settings = {
            "fail_fast": rng.random() < 0.15,
            "pipelined": rng.random() < 0.15,
            "max_active_runs": rng.choice([None, None, 1]),
            "max_active_tasks": rng.choice([None, 2]),
            "dagrun_timeout": rng.choice([None, None, None, 40, 200, 20_000]),
        }
        if world.limited:
            self.settings["limits"] = self._rng("run limits").sample(RUN_LIMITS, seed % 3)
        self.timeout = self.settings["dagrun_timeout"]
        kinds = {f"t{number}": rng.choice(KINDS) for number in range(rng.randint(2, 5))}
        if world.saga:
            kinds = {name: "message" if kind in ("signal", "poke") else kind for name, kind in kinds.items()}
        self.blocks = list(kinds)
        self.renamable = [name for name, kind in kinds.items() if kind not in ("group", "loop", "bracket", "empty")]
        with DAG(DAG_ID, **self.settings | ({} if version.timeout else {"dagrun_timeout": None})) as self.dag:
            for name, kind in kinds.items():
                if name != version.without:
                    self._earlier = [step for step in self.steps.values() if step.kind != "setup"]
                    self._block(name, kind)
        for made in self.dag.tasks:
            self.steps[name_of(made.task_id)].upstream = set(map(name_of, made.upstream_task_ids))

    def __str__(self):
        plain = vars(Step("", ""))
        lines = [str({name: value for name, value in self.settings.items() if value})]
        for step in self.steps.values():
            unusual = {name: value for name, value in vars(step).items() if value != plain[name]}
            lines.append(" ".join(f"{name}={value}" for name, value in unusual.items() if name != "name"))
        return "\n".join(lines)

    def below(self, names):
        """These steps, and all that a repair with `downstream` may reach."""
        found = set(names)
        for step in self.steps.values():
            if step.upstream & found:
                found.add(step.name)
        return found

    def _rng(self, name):
        return random.Random(f"{self.seed} {name}")

    def _block(self, name, kind):
        if kind == "literal":
            self._step(name, over=["a", "b", "c"])
        elif kind == "fed":
            self._step(name, over=self._step(f"{name}_items", "items"))
        elif kind in ("group", "loop", "bracket"):
            getattr(self, f"_{kind}")(name)
        else:
            self._step(name, kind)

    def _bracket(self, name, item=None, **place):
        setup = self._step(f"{name}_up", "setup", item=item, bracket=name, **place)
        work = self._step(f"{name}_work", "work", after=setup, bracket=name, **place)
        teardown = self._step(f"{name}_down", "teardown", after=work, bracket=name, **place)
        self._results[teardown].as_teardown(setups=self._results[setup])

    def _group(self, name, **place):
        rng = self._rng(f"{name} group")
        source = self._step(f"{name}_items", "items", **place) if rng.random() < 0.7 else ""
        place |= {"mapping": name, "source": source}

        @task_group(group_id=name.rpartition(".")[2])
        def lanes(item):
            first = None
            if rng.random() < 0.4:
                self._bracket(f"{name}.b", item, **place)
            else:
                first = self._step(f"{name}.a", item=item, **place)
                self._step(f"{name}.b", item=rng.choice([None, item]), after=first, **place)
            # A loop's body must end in one task.
            if self.version.longer_groups and "loop" not in place:
                self._step(f"{name}.added", item=item, after=rng.choice([None, first]), **place)

        lanes.expand(item=self._results[source] if source else ["a", "b"])

    def _loop(self, name):
        rng = self._rng(f"{name} loop")

        @task_group(group_id=name)
        def body():
            shape = rng.random()
            if shape < 0.25:
                self._bracket(f"{name}.b", loop=name)
            elif shape < 0.5:
                self._group(f"{name}.g", loop=name)
            elif shape < 0.75:
                self._step(f"{name}.a", over=self._step(f"{name}.items", "items", loop=name), loop=name)
            else:
                self._step(f"{name}.a", loop=name)

        rounds, until = rng.choice([2, 2, 3]), rng.choice([None, self.world.until])
        body.loop(max_iterations=rounds, until=until)
        gate = self.gates[name] = f"{name}.{'until' if until else '__loop_gate'}"
        self.steps[gate] = Step(gate, "gate", gate, loop=name)
        if until is None:
            self.fixed_rounds[name] = rounds

    def _step(self, name, kind="plain", *, over=None, item=None, after=None, **place):
        rng = self._rng(name)
        step = Step(name, kind, name, **place)
        self._draw_behaviour(step, rng)
        if self.world.limited and kind != "empty":
            draw = self._rng(f"{name} limits")
            step.options["limits"] = draw.sample(list(TASK_LIMITS), draw.choice([0, 1, 1, 2, 3]))
            step.backs_off = draw.random() < 0.15
        options = dict(step.options)
        if self.world.saga and kind in ("plain", "work", "setup") and self._rng(f"{name} undo").random() < 0.7:
            step.has_undo, options["undo"] = True, self.world.undos.task_for(self._rng(f"{name} undo task"))
        if name in self.renamable:
            carries, renamed = rng.random() < 0.5, name == self.version.renamed
            step.task_id += (CARRIED if carries else UNRELATED) * renamed
            step.name = name_of(step.task_id)
            if carries:
                options["was"] = name if renamed else name + CARRIED
        options |= {"task_id": step.task_id.rpartition(".")[2], "trigger_rule": step.rule}
        above = [after] if after else []
        if kind not in ("setup", "teardown") and self._earlier:
            # The order of preference is the same in every version, so a dropped task changes few edges.
            ranked = sorted(
                self._earlier, key=lambda other: self._rng(name + other.name.removesuffix(UNRELATED)).random()
            )
            above += [other.name for other in ranked[: rng.choice([0, 1, 1, 1, 2])]]
        if kind == "signal":
            made = SignalSensor(name=rng.choice(SIGNALS), **options)
        elif kind == "message":
            step.awaits = rng.sample(MESSAGES, rng.choice([1, 2]))
            made = MessageSensor(names=step.awaits, **options)
        elif kind == "input":
            made = HITLEntryOperator(subject="Go on?", response_timeout=400, **options)
        elif kind == "empty":
            made = EmptyOperator(**options)
        else:
            with_result = [other for other in above if self.steps[other].kind in ("plain", "setup", "work", "items")]
            taken = [other for other in with_result if other == after or self._rng(other + name).random() < 0.7]
            step.inputs = {other: self.steps[other].task_id for other in taken}
            inputs = {other: self._results[other] for other in step.inputs}
            decorator = {"branch": task.branch, "poke": task.sensor}.get(kind, task)
            declared = decorator(self.world.code_of(step), **options)
            if over is None:
                made = declared(item=item, inputs=inputs)
            else:
                step.mapping, step.source = name, over if isinstance(over, str) else ""
                made = declared.partial(inputs=inputs).expand(item=self._results[over] if step.source else over)
        for other in above:
            self.dag.get_task(self.steps[other].task_id) >> made
        self.steps[step.name], self._results[step.name] = step, made
        return step.name

    def _draw_behaviour(self, step, rng):
        rule = rng.choice(RULES)
        if step.kind in ("plain", "empty") and not self.settings["fail_fast"]:
            step.rule = rule
        if step.kind in ("signal", "message", "empty"):
            return
        if step.kind == "input":
            step.options = {"pool": "small"}
            return
        if step.kind == "poke":
            step.options = {"poke_interval": 30, "mode": "reschedule"}
            return
        step.failures, step.skips = rng.choice([0, 0, 0, 0, 1, 1, 9]), rng.random() < 0.05
        step.asks, step.keeps_state = rng.random() < 0.12, bool(step.mapping or rng.random() < 0.2)
        step.seconds = rng.choice([0, 0, 5, 50])
        step.dying_turns, step.dying_seconds = rng.choice([(0, 0), (0, 0), (3, 0), (30, 0), (0, 70)])
        for option, value, chance in [
            ("retries", 1, 0.3),
            ("pool", "small", 0.3),
            ("max_active_tis_per_dag", 1, 0.15),
            ("max_active_tis_per_dagrun", 1, 0.15),
            ("execution_timeout", 20, 0.1),
            ("on_failure_callback", _callback, 0.15),
        ]:
            if rng.random() < chance:
                step.options[option] = value
        if "retries" in step.options:
            step.options["retry_delay"] = rng.choice([1, 100])


async def _callback(context):
    pass
