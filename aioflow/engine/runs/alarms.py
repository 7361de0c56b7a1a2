"""A run's alarms, such as its timeout. Each is stored with the run, and brings it back into memory."""

from collections.abc import Callable

from aioflow.core.live_run import LiveRun
from aioflow.engine.runs.part import Context, Part


class Alarms(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.handlers: dict[str, Callable[[LiveRun, str], None]] = {}
        """What to do when an alarm is due, by the first word of its name."""

    def add(self, run: LiveRun, name: str, when: float) -> None:
        self.transitions().set_facts(run, run.facts._replace(alarms={**run.facts.alarms, name: when}))
        self.set_timer(run)

    def set_timer(self, run: LiveRun) -> None:
        if run.timer is not None:
            run.timer.cancel()
        alarms = () if run.facts.held else run.facts.alarms.values()
        run.timer = self.timers.call_at(min(alarms), self.fire, run) if alarms else None

    def fire(self, run: LiveRun) -> None:
        transitions, alarms = self.transitions(), run.facts.alarms
        later = {name: when for name, when in alarms.items() if when > transitions.now}
        transitions.set_facts(run, run.facts._replace(alarms=later))
        self.set_timer(run)
        for name, when in alarms.items():
            if when <= transitions.now:
                self.handlers[name.split()[0]](run, name)
