"""The engine's methods for people's notes on runs and task instances."""

from dataclasses import dataclass
from datetime import datetime

from aioflow.engine.api.overview import OverviewMethods
from aioflow.engine.api.run import Run
from aioflow.engine.runs.notes import Notes
from aioflow.exceptions import InvalidRequest
from aioflow.model.support.access import ACTOR
from aioflow.secrets.masking import mask
from aioflow.store.database import storable
from aioflow.store.pages import Page
from aioflow.store.queries.notes import NoteRow
from aioflow.store.records import moment

LONGEST_NOTE = 1000


@dataclass(frozen=True, slots=True)
class Note:
    """What someone has written about a run, or about one of its task instances."""

    dag_id: str
    run_id: str
    task_id: str | None
    """None for a note on the run."""
    map_index: int
    text: str
    author: str | None
    """None if the program wrote it outside `acting_as`."""
    written_at: datetime


class NoteMethods(OverviewMethods):
    async def set_note(self, run: Run, text: str | None, task_id: str | None = None, map_index: int = -1) -> None:
        """Write the note of a run, or of one of its task instances, in place of any that it had. None removes it.

        A note has up to 1,000 characters, and known secrets in it are masked. It outlasts a clear, and is pruned with
        its run. For a mapped task, `map_index` -1 is the task as a whole.
        """
        if not isinstance(text, str | None) or len(text or "") > LONGEST_NOTE:
            raise InvalidRequest(f"A note is text of up to {LONGEST_NOTE:,} characters. Link to anything longer.")
        if task_id is None and map_index != -1:
            raise InvalidRequest("Say which task has that map_index: give its task_id.")
        if task_id is not None:
            task_id = await self._store.history.latest(run._key, run.dag_id, task_id)
            some = await self.task_instances(run.dag_id, run.run_id, task_id=task_id, limit=1)
            if map_index != -1 or not some.items:
                await self.task_instance(run, task_id, map_index)
        actor = ACTOR.get()
        await self._submit(
            Notes.set_note,
            dag_id=run.dag_id,
            run_id=run.run_id,
            task_id=task_id,
            map_index=map_index,
            text=storable(text or "").strip(),
            by=storable(actor.name) if actor else "",
        )

    async def notes(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        *,
        search: str = "",
        scan: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> Page[Note]:
        """Notes on runs and their tasks, latest first. Each word of `search` is in the text, the author or an id.

        `scan` lists a slice at a time, as it does for `runs()`.
        """
        if dag_id is not None:
            await self.dag_structure(dag_id)
        page = await self._store.notes.page(dag_id, run_id, search.split(), scan, limit, offset)
        return page.holding(list(map(note_of, page.items)))


def note_of(row: NoteRow) -> Note:
    subject = row.dag_id, row.run_id, row.task_id or None, row.map_index
    return Note(*subject, mask(row.text), row.author or None, moment(row.at))
