"""People's notes on runs and task instances. They are rows of their own, so no repair touches one."""

from aioflow.engine.runs.part import Part
from aioflow.engine.runs.run_cache import no_such_run
from aioflow.engine.support.commands import command
from aioflow.secrets.masking import mask
from aioflow.store.database import storable
from aioflow.store.schema import NOTES


class Notes(Part):
    @command("set_note")
    async def set_note(self, dag_id: str, run_id: str, task_id: str | None, map_index: int, text: str, by: str) -> None:
        if (run := await self.store.runs.find(dag_id, run_id)) is None:
            raise no_such_run(dag_id, run_id)
        subject = run.key, task_id or "", map_index
        if text := storable(mask(text)):
            words = " ".join((text, by, dag_id, run_id, task_id or "")).lower()
            self.commits.put(NOTES, (*subject, text, by, self.now(), words))
        else:
            self.commits.drop(NOTES, *subject)
