"""What a user relies on, checked against every event and every call of a task's code.

Each complaint begins with the name of the promise that was broken.
"""

from collections import defaultdict
from contextlib import contextmanager

from support.model.dags import PACE, PACE_STARTS, TASK_LIMITS, UNRELATED, name_of
from support.model.ledger import (
    BAD,
    BLOCKED,
    FAILED,
    FINISHED,
    REMOVED,
    SKIPPED,
    SUCCESS,
    Instance,
    RunLedger,
    lets_run,
    lets_skip,
)
from support.model.undos import is_undo
from support.model.world import Try, flat

from aioflow.exceptions import AirflowNotFoundException, InvalidRequest

CANCELLED = "Enough."
ABORTS = (CANCELLED, "fail_fast", "dagrun_timeout", "has failed again", "could not run")
OTHER_ITEM, NO_RESULT = "gives this instance another item", "never got the result"
OTHER_CAUSES = ("planned", "execution_timeout", "max_iterations", "no longer has the XCom")


class Checks:
    def __init__(self, world):
        self.world = world
        self.runs: dict[str, RunLedger] = {}
        self.graphs = []
        """The versions that have been loaded since the last look, the current one last."""
        self.parallelism = 0
        self.paused = False
        """True only if the DAG has been paused throughout since the last look."""
        self._expected = defaultdict(list)
        self._items, self._keys = {}, {}
        self._lost_starts = False
        self._paced: dict[Try, float] = {}

    # What the test is about to do.

    def will_load(self, graph):
        if graph not in self.graphs[-1:]:
            self.graphs.append(graph)
            for run in self.runs.values():
                run.graphs.append(graph)
                run.deployed, run.held = True, ""

    def will_adopt(self):
        for run in self.runs.values():
            run.adopted, run.held = True, ""

    def will_cancel(self, run_id, stop_teardowns):
        run = self.run(run_id)
        run.cancels, run.held = run.cancels + 1, ""
        run.stops_teardowns |= stop_teardowns

    @contextmanager
    def repairing(self, run_id, task_ids, downstream, **how):
        run, refused = self.run(run_id), False
        run.held = ""
        try:
            yield
        except (AirflowNotFoundException, InvalidRequest):
            refused = True
            raise
        finally:
            # Only now, since a deploy may have overtaken it.
            if not refused:
                self._note_repair(run, task_ids, downstream, how)

    @staticmethod
    def _note_repair(run, task_ids, downstream, how):
        names = {name for graph in run.graphs for name in graph.steps}
        if task_ids is not None:
            names = named = {name_of(task_ids[0]).partition("@")[0]}
            for graph in run.graphs if downstream else ():
                names = names | graph.below(named)
        run.adopted |= task_ids is None and how["map_index"] is None and how.get("only_failed") is False
        run.repairs.append({"names": names, "only": task_ids is not None and not downstream, **how})
        run.marks |= {(name, how["state"]) for name in names if "state" in how}
        # Only a clear or a success resumes a run. After another mark, the cancel still stands as it was given.
        run.ended_without_teardowns &= how.get("state", SUCCESS) != SUCCESS
        run.stops_teardowns |= run.ended_without_teardowns

    def run(self, run_id):
        if run_id not in self.runs:
            self.runs[run_id] = RunLedger(list(self.graphs), deployed=len(self.graphs) > 1)
        return self.runs[run_id]

    def forget(self, run_id):
        """The run has been pruned, and its id may be used again."""
        del self.runs[run_id]
        self.world.undos.forget(run_id)
        for notes in (self._expected, self._keys, self.world.results):
            for of in [of for of in notes if of.run_id == run_id]:
                del notes[of]
        self._items = {key: call for key, call in self._items.items() if call.of.run_id != run_id}

    # Events.

    def event(self, event):
        run, state = self.run(event.run_id), event.state and event.state.value
        undos = self.world.undos
        if state == "posted":
            return
        if is_undo(event.task_id):
            undos.undo_event(event, state)
            return
        if event.task_id is None:
            undos.run_event(event.run_id, state, run.stops_teardowns)
            run.state = state
            if state == "running" and run.began is None:
                run.began = event.at.timestamp()
            if state == "running":
                self._check_run_limits()
            if state == SUCCESS:
                self._in_some_version(run, self._work_left)
            if state in FINISHED:
                self._in_some_version(run, self._teardown_left)
            return
        of = Try.of(event.run_id, event.task_id, event.map_index, event.try_number)
        instances = run.instances.setdefault((of.name, of.iteration), {})
        old = instances.get(of.index) or Instance()
        if state == REMOVED and of.index < 0 and old.outcome and old.task_id != event.task_id:
            # That is the blank under a renamed task's other id.
            return
        new = Instance(state, event.seq, event.task_id)
        if state not in (None, REMOVED):
            new.started, new.first_upstream, new.item = old.started, old.first_upstream, old.item
        if old.outcome and state in FINISHED:
            # A mark leaves the result in place.
            new.result = old.result
        if state == FAILED and OTHER_ITEM in event.reason:
            self._check_item_changed(run, of, old)
            new.undone = new.outdated = True
            instances[of.index] = new
            return
        if old.outcome and state != REMOVED and not (state in FINISHED and self._stands_for_lanes(run, of)):
            self._check_change_of_finished(run, of, old, state)
        if of.index >= 0 and state != REMOVED and (whole := instances.pop(-1, None)) and whole.outcome:
            run.unexpanded[of.name, of.iteration] = whole
        whole = run.unexpanded.get((of.name, of.iteration))
        if whole and whole.state == state and not old.state:
            # Another task of its group was cleared, and the group has now expanded. This one keeps its state.
            new.undone = whole.undone and not (state == SKIPPED and self._has_cause(run, of, state))
        elif state == SKIPPED == old.outcome and self._stands_for_lanes(run, of):
            # The same, where the group turns out to have nothing to expand.
            new.undone = old.undone and not self._has_cause(run, of, state)
        elif state == "running":
            self._start(run, of, new)
        elif state == SUCCESS:
            self._succeed(run, of, old, new, event.reason)
        elif state == SKIPPED:
            if "passed over" in event.reason:
                # A repair may bring it back before the run is next read.
                run.passed_over.add(of.name)
            new.undone = of not in self.world.skipped and not self._has_cause(run, of, state)
        elif state == FAILED:
            new.undone = any(word in event.reason for word in ABORTS)
            planned = (of.name, state) in run.marks or any(word in event.reason for word in OTHER_CAUSES)
            planned |= NO_RESULT in event.reason and self._lacks_input(run, of)
            planned |= "input has shrunk" in event.reason and any(
                run.item_for(graph, of) in (None, "no item") and graph.steps.get(f"{step.mapping}.b_down")
                for graph, step in self._versions(run, of)
            )
            assert new.undone or planned, f"errors: {of} failed with {event.reason!r}"
            if self.graphs[-1].settings["fail_fast"]:
                # An abort releases a held run, for its teardowns.
                run.held = ""
        elif state == BLOCKED:
            assert self._has_cause(run, of, state), f"verdicts: {of} is upstream_failed, and nothing above it failed"
        instances[of.index] = new
        undos.work_event(of, state, event.reason, new.earned and old.state == "running")

    @staticmethod
    def _in_some_version(run, complain, *arguments):
        complaints = [complain(run, graph, *arguments) for graph in run.graphs]
        assert not all(complaints), complaints[-1]

    @staticmethod
    def _versions(run, of):
        return [(graph, graph.steps[of.name]) for graph in run.graphs if of.name in graph.steps]

    def _stands_for_lanes(self, run, of):
        """A mapped group is sized again when any of its tasks is cleared. The others' states wait for that size."""
        return of.index < 0 and any(step.mapping not in ("", step.name) for _, step in self._versions(run, of))

    def _check_item_changed(self, run, of, old):
        assert old.state in (SUCCESS, SKIPPED), f"items: {of} failed for another item, and was {old.state}"
        items = {run.item_for(graph, of) for graph, step in self._versions(run, of) if step.source}
        assert items, f"items: {of} failed for another item, and has no source"
        assert not old.earned or None in items or items != {old.item[1]}, f"items: {of} failed, and had its own item"

    def _lacks_input(self, run, of):
        return run.deployed and any(
            not each.earned
            for graph, step in self._versions(run, of)
            for name in step.inputs
            for each in run.seen(graph, of, name)
        )

    def _check_change_of_finished(self, run, of, old, state):
        if state in FINISHED:
            assert state == old.state or (of.name, state) in run.marks, (
                f"finished: {of} went from {old.state} to {state}"
            )
            return
        assert state is None, f"finished: {of} was {old.state}, and is {state} without having been cleared"
        if old.state == SUCCESS and not self.world.undos.was_begun(of):
            asked = any(
                self._may_clear(repair, of, step) for repair in run.repairs for _, step in self._versions(run, of)
            )
            if not asked and self._versions(run, of):
                self.world.undos.expect_undo(of)

    @staticmethod
    def _may_clear(repair, of, step):
        if step.kind in ("setup", "teardown"):
            return True
        if "state" in repair:
            return False
        if of.iteration > 1 and {f"{step.loop}.until", f"{step.loop}.__loop_gate"} & repair["names"]:
            return True
        other_index = repair["only"] and of.index >= 0 and repair["map_index"] not in (None, of.index)
        return of.name in repair["names"] and not repair["only_failed"] and not other_index

    def _succeed(self, run, of, old, new, reason):
        kinds = {step.kind for _, step in self._versions(run, of)}
        if old.state == SUCCESS:
            new.earned, new.result = old.earned, old.result
        elif old.state == "running" and "by hand" not in reason and (of in self.world.results or "gate" in kinds):
            new.earned, new.result = True, self.world.results.get(of)
        if "items" in kinds and new.earned:
            for name in {name for graph in run.graphs for name, step in graph.steps.items() if step.source == of.name}:
                for index, each in run.instances.get((name, of.iteration), {}).items():
                    each.surplus = index >= len(new.result)
        if "branch" in kinds:
            run.branched.add(of.name)
        if "empty" in kinds and (of.name, SUCCESS) not in run.marks:
            self._in_some_version(run, self._too_early, of, new)

    def _start(self, run, of, new):
        versions = self._versions(run, of)
        assert versions, f"deploys: {of} started, and the code has no such task"
        assert not run.held, f"deploys: {of} started while its run was held: {run.held}"
        assert not self.paused or versions[0][1].kind == "teardown", f"pause: {of} started"
        self._in_some_version(run, self._too_early, of, new)
        twin = of.name.removesuffix(UNRELATED) if of.name.endswith(UNRELATED) else of.name + UNRELATED
        repeated = any(each.earned for each in run.all_of(twin, 0).values())
        accepted = run.adopted or (of.name, SUCCESS) in run.marks
        assert accepted or not repeated, f"deploys: {of} repeats the work of {twin}"
        self._expected[of] += [self._arguments(run, graph, of) for graph, _ in versions]
        new.started = new.seq
        if new.item[0] != of.number:
            new.item = of.number, run.item_for(versions[-1][0], of)
        if new.first_upstream is None:
            new.first_upstream = set.intersection(*(step.upstream for _, step in versions))

    def _too_early(self, run, graph, of, new):
        if (step := graph.steps.get(of.name)) is None:
            return f"deploys: {of} started, and the code has no such task"
        names, rule = step.upstream - run.passed_over, "all_done" if step.kind == "teardown" else step.rule
        if new.first_upstream is not None:
            # A task that has begun does not wait for an upstream that is added later.
            names = names & new.first_upstream
        above = run.above(graph, of, names)
        states = {each.outcome for each in above}
        # A surplus instance that has finished keeps its state, and no longer counts once its mapping has shrunk.
        if (kept := {each.outcome for each in above if not (each.surplus and each.outcome)}) and lets_run(rule, kept):
            states = kept
        needs_one = rule.startswith("one_") or "min_one" in rule
        if not lets_run(rule, states) and (names == step.upstream or not needs_one):
            return f"order: {of} ({rule}) started while {sorted(names)} were {states}"
        if step.source and of.index >= 0 and not run.seen(graph, of, step.source)[0].outcome:
            return f"order: {of} started while {step.source}, which gives its item, had not finished"
        if step.kind in ("work", "teardown"):
            [setup], [teardown] = (run.seen(graph, of, f"{step.bracket}_{end}") for end in ("up", "down"))
            if setup.state != SUCCESS and not (setup.outdated and step.kind == "teardown"):
                return f"order: {of} started while its setup was {setup.state}"
            if step.kind == "work" and setup.earned and teardown.started > setup.seq:
                return f"teardowns: {of} started after its teardown, with no new setup"
        return None

    @staticmethod
    def _arguments(run, graph, of):
        """The item that a try must get, if that is known, and for each input the results and whether they are all."""
        step, inputs = graph.steps[of.name], {}
        for name in step.inputs:
            seen = run.seen(graph, of, name)
            # A surplus instance's result is dropped only if its mapping had work left, and so shrank.
            certain = [each for each in seen if each.earned and not each.surplus]
            results = [leaf for each in certain for leaf in flat(each.result)]
            inputs[name] = results, len(certain) == len(seen) and not step.rule.startswith("one_")
        return run.item_for(graph, of), inputs

    def _has_cause(self, run, of, state):
        return (of.name, state) in run.marks or any(
            self._follows(run, graph, step, of, state) for graph, step in self._versions(run, of)
        )

    @staticmethod
    def _follows(run, graph, step, of, state):
        """Whether the DAG itself gives an instance this state. A skip by an abort is no cause for another."""
        above = run.above(graph, of, step.upstream)
        states = {None if each.undone and each.state == SKIPPED else each.outcome for each in above}
        source = run.seen(graph, of, step.source)[0] if step.source and of.index < 0 else None
        alike = [each for each in run.all_of(of.name, of.iteration).values() if each.state == state and not each.undone]
        if alike and of.index >= 0 and step.mapping == step.name:
            # One verdict serves all of a task's instances, which may be made some turns later.
            return True
        if of.index >= 0 and state == SKIPPED and any((name, SKIPPED) in run.marks for name in step.upstream):
            # That verdict may be from before a second mark, which brings back nothing that was skipped.
            return True
        if state == BLOCKED:
            return bool(states & BAD or (source and not source.earned) or "all_done_min" in step.rule)
        if source and (source.result == [] or (source.state == SKIPPED and not source.undone)):
            return True
        return lets_skip(step.rule, states) or bool(step.upstream & run.branched)

    @staticmethod
    def _work_left(run, graph):
        needed = {name for step in graph.steps.values() if step.kind != "teardown" for name in step.upstream}
        for step in graph.steps.values():
            for iteration in () if step.name in run.passed_over else run.iterations(graph, step):
                instances = run.all_of(step.name, iteration)
                for index, each in instances.items():
                    if each.surplus and each.outcome:
                        continue
                    excused = each.state == SKIPPED and (step.name, SKIPPED) in run.marks
                    # A teardown's failure does not fail its run, whatever its cause.
                    excused |= each.state == FAILED and step.kind == "teardown"
                    last = not (step.name in needed or step.kind == "teardown" or step.loop)
                    if not each.outcome or (each.undone and not excused) or (last and each.state in BAD):
                        return f"success: the run succeeded with {step.name}@{iteration}[{index}] left {each.state}"
                source = run.at(step.source, iteration, -1)
                sized_by_it = source.earned and any(each.started > source.seq for each in instances.values())
                if sized_by_it and not set(range(len(source.result))) <= set(instances):
                    return f"success: {step.name} has the instances {list(instances)} for the items {source.result}"
                for index, item in enumerate(source.result) if sized_by_it else ():
                    if instances[index].earned and instances[index].item[1] not in (None, item):
                        return f"success: {step.name}[{index}] ran on {instances[index].item[1]!r}, never on {item!r}"
        return None

    @staticmethod
    def _teardown_left(run, graph):
        for (name, iteration), instances in () if run.stops_teardowns else run.instances.items():
            if name in graph.steps and graph.steps[name].kind == "setup":
                down = f"{graph.steps[name].bracket}_down"
                marked = any((each, state) in run.marks for each in (down, name) for state in FINISHED)
                for index, setup in instances.items():
                    if setup.earned and not marked and run.at(down, iteration, index).started < setup.seq:
                        return f"teardowns: the run ended without {down}@{iteration}[{index}] after its setup"
        return None

    # Calls.

    def calls(self, power_cut):
        """Check the calls so far. The events up to them have been read."""
        world = self.world
        assert not world.complaints, world.complaints[0]
        world.undos.check_calls(lambda run_id, at: self._past_timeout(self.run(run_id), at))
        calls, world.calls = world.calls, []
        # A pipelined task may have begun on what a power cut then lost.
        lost = power_cut and self.graphs[-1].settings["pipelined"]
        self._lost_starts |= lost
        for call in calls:
            assert not call.repeated or self._lost_starts, f"finished: {call.of} had returned, and was called again"
            self._check_limits(call)
            self._check_teardown_is_alone(call)
            if not lost:
                self._check_arguments(call)
            self._check_key(call)

    def _check_arguments(self, call):
        run = self.run(call.of.run_id)
        if call.step.kind == "poke":
            # A sensor's checks have no events to place them by.
            for name, got in call.inputs.items():
                assert got or run.marks or run.deployed or not run.at(name, 0, -1).seq or name.endswith("items"), (
                    f"results: {call.of} checked without the result of {name}"
                )
            return
        expected = self._expected[call.of]
        assert expected, f"finished: {call.of} ran with no event of its start"
        assert any(self._fits(call, *each) for each in expected), (
            f"results: {call.of} got the item {call.item!r} and {call.inputs}, not {expected[-1]}"
        )

    @staticmethod
    def _fits(call, item, inputs):
        if inputs.keys() != call.inputs.keys() or (item and call.item and item != call.item):
            return False
        return all(
            sorted(results) == sorted(call.inputs[name]) if complete else set(results) <= set(call.inputs[name])
            for name, (results, complete) in inputs.items()
        )

    def _check_key(self, call):
        instance = call.of._replace(number=0)
        other = self._items.setdefault(call.key, call)
        assert (other.of._replace(number=0), other.item) == (instance, call.item), (
            f"keys: {other.of} with the item {other.item!r} and {call.of} with {call.item!r} share an idempotency key"
        )
        earlier, self._keys[instance] = self._keys.get(instance, call), call
        # A task of a mapped group that does not take the item cannot tell whether it has changed.
        same_work = earlier.item == call.item and (call.item or not call.step.source)
        same_work = same_work and not self.world.undos.is_reversed(earlier.key)
        # A pipelined task may have begun after an undo whose end a power cut then lost.
        same_work = same_work and not (self._lost_starts and self.world.undos.was_begun(call.of))
        assert earlier.key == call.key or not same_work, f"keys: {call.of} has another key than {earlier.of}"

    def _past_timeout(self, run, now):
        timeout = self.graphs[-1].timeout
        # Events round their times.
        return timeout and run.began is not None and now >= run.began + timeout - 1e-5

    def _check_limits(self, call):
        of, options, beside = call.of, call.step.options, call.beside
        for other in beside:
            assert other.of[:4] != of[:4], f"limits: {of} began while {other.of} still ran"
        if call.step.kind == "teardown" and self._past_timeout(self.run(call.of.run_id), call.at):
            beside = [other for other in beside if other not in call.beside_stopped]
        same_task = [other for other in beside if other.of.name == of.name]
        limits = {
            # Stopped code keeps its other slots, but not what every DAG needs.
            "parallelism": (self.parallelism, [other for other in beside if other not in call.beside_stopped]),
            "max_active_tasks": (self.graphs[-1].settings["max_active_tasks"], beside),
            "the pool": (int("pool" in options), [other for other in beside if "pool" in other.step.options]),
            "max_active_tis_per_dag": (options.get("max_active_tis_per_dag"), same_task),
            "max_active_tis_per_dagrun": (
                options.get("max_active_tis_per_dagrun"),
                [other for other in same_task if other.of[:3] == of[:3]],
            ),
        }
        for limit in options.get("limits", ()):
            key = TASK_LIMITS[limit]
            sharing = [other for other in beside if limit in other.step.options["limits"] and key(other) == key(call)]
            limits[limit.name] = limit.slots, sharing
        # A try that parks is called again, and that is no start.
        if PACE in options.get("limits", ()) and self._paced.setdefault(of, call.at) == call.at:
            recent = [str(other) for other, at in self._paced.items() if at + 60 > call.at]
            assert len(recent) <= PACE_STARTS, f"limits: {recent} began within a minute"
        for limit, (size, holders) in limits.items():
            assert not size or len(holders) < size, (
                f"limits: {of} began while {[str(other.of) for other in holders]} filled {limit}"
            )

    def _check_run_limits(self):
        running = [run_id for run_id, run in self.runs.items() if run.state == "running" and not run.cancels]
        for limit in self.graphs[-1].settings.get("limits", ()):
            keys = [limit.key and limit.key(run_id) for run_id in running]
            assert all(keys.count(key) <= limit.slots for key in keys), f"limits: {running} exceed {limit.name}"

    def _check_teardown_is_alone(self, call):
        for other in call.beside if call.step.bracket else ():
            places = [(each.step.bracket, each.of.run_id, each.of.iteration, each.of.index) for each in (call, other)]
            if places[0] == places[1] and "teardown" in (call.step.kind, other.step.kind):
                excused = other in call.beside_stopped and self._past_timeout(self.run(call.of.run_id), call.at)
                assert excused, f"teardowns: {call.of} began while {other.of} still ran"

    # What the engine shows once it is at rest.

    def note_passed_over(self, run_id, tasks):
        self.run(run_id).passed_over |= {
            name_of(each.task_id).partition("@")[0] for each in tasks if each.notes.get("passed_over")
        }

    def shown(self, info, tasks, engine_lives):
        run, graph = self.run(info.run_id), self.graphs[-1]
        assert info.state == run.state, f"history: run {info.run_id} is {info.state}, and its events say {run.state}"
        run.passed_over = set()
        self.note_passed_over(info.run_id, tasks)
        with_state = {name_of(each.task_id): each.task_id for each in tasks if each.state}
        for each in [each for each in tasks if not is_undo(each.task_id)]:
            of = Try.of(info.run_id, each.task_id, each.map_index, each.try_number)
            told = run.at(of.name, of.iteration, of.index).outcome
            if not each.state and run.graphs != [graph] and with_state.get(of.name, each.task_id) != each.task_id:
                # A run that has yet to move onto the new code may list a blank under a renamed task's other id.
                continue
            if each.state in FINISHED or (told and each.state != REMOVED and not self._stands_for_lanes(run, of)):
                assert each.state == told, f"history: {of} is {each.state}, and its events say {told}"
            if info.ended_at and run.graphs == [graph]:
                assert each.state in (*FINISHED, REMOVED), f"ends: {of} is {each.state} in a run that has ended"
        run.repairs = []
        # An engine that died may not have written the release that its new code will give again.
        run.held = info.held if engine_lives else run.held and info.held
        left = [each.task_id for each in tasks if is_undo(each.task_id) and each.state not in FINISHED]
        assert not (info.ended_at and left), f"ends: {left} have not ended, and their run has"
        undone = [each.task_id for each in tasks if each.notes.get("undone") and name_of(each.task_id) in graph.steps]
        assert info.state != SUCCESS or run.deployed or not undone, f"undo: the run succeeded with {undone} undone"
        if info.ended_at:
            run.ended_without_teardowns |= run.stops_teardowns
            run.cancels, run.stops_teardowns = 0, False
        elif info.state == "running" and not info.held:
            run.graphs = [graph]

    def at_rest(self):
        self.graphs = self.graphs[-1:]
        running = [name for name, run in self.runs.items() if run.state == "running" and not run.cancels]
        assert len(running) <= (self.graphs[0].settings["max_active_runs"] or 9), f"limits: {running} run together"

    def stall(self, shown, waits_for_time):
        """The next repair or restart would set a stalled run going again, so waiting for its end proves too little."""
        if self.world.stopped_code_runs:
            return None
        running = [(info, tasks) for info, tasks in shown if info.state == "running"]
        slots_taken = any(each.state == "running" for _, tasks in running for each in tasks)
        if not running and (queued := [info.run_id for info, _ in shown if info.state == "queued"]):
            return f"ends: {queued} are queued, and no run is running"
        for info, tasks in running:
            if not info.held and {each.state for each in tasks} <= {None, REMOVED, *FINISHED}:
                return f"ends: run {info.run_id} is running, and none of its tasks is under way"
            # One that was cut off stays scheduled while it waits for its upstream too.
            wants_slot = any(each.state == "scheduled" and not each.started_at for each in tasks)
            if not info.held and wants_slot and not slots_taken and not waits_for_time:
                return f"ends: tasks of run {info.run_id} wait for slots that no task holds"
        return None
