"""The route that lists notes, and the fields that they add to runs and task instances."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import notes_of
from aioflow.engine.api.notes import LONGEST_NOTE
from aioflow.web import filters, shapes
from aioflow.web.wire import Name, Paging, Search, TheEngine, listing

router = APIRouter(tags=["Notes"])

UpdateMask = Annotated[list[str] | None, Query(description="Change only these fields.")]
NoteText = Annotated[str | None, Field(max_length=LONGEST_NOTE, description="Null or empty removes the note.")]


class Note(BaseModel):
    dag_id: str
    run_id: str
    task_id: str | None
    map_index: int
    text: str
    author: str | None
    written_at: datetime


class Notes(shapes.Searched):
    notes: list[Note]


class NoteFilter(Paging):
    search: Search = Field("", description="Words that are all in the text, the author or an id.")
    dag_id: Name | None = None
    run_id: Name | None = None
    scan: filters.Scan = None


@router.get("/notes", response_model=Notes)
async def get_notes(engine: TheEngine, asked: Annotated[NoteFilter, Query()]) -> Response:
    """Latest first. To write one, PATCH its run or task instance with `note`."""
    page = await engine.notes(**dict(asked))
    return listing("notes", list(map(asdict, page.items)), page.total, page.capped, page.next_scan)


def fields_to_change(body: BaseModel, update_mask: list[str] | None, state_field: str) -> set[str]:
    """Which of the state and the note a PATCH sets."""
    given = {name for name in body.model_fields_set if name == "note" or getattr(body, name) is not None}
    if update_mask is not None:
        given &= {name for listed in update_mask for name in listed.split(",")}
    if not (chosen := given & {state_field, "note"}):
        raise HTTPException(422, f"body: Give {state_field} or note, and name it in update_mask if there is one.")
    return chosen


async def with_notes(engine: Engine, shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give runs or task instances the notes that people have written. Such a note replaces the `note` that one had."""
    found = await notes_of(engine, {(one["dag_id"], one["dag_run_id"]) for one in shown})
    notes = {(note.dag_id, note.run_id, note.task_id, note.map_index): note for note in found}
    for one in shown:
        subject = one["dag_id"], one["dag_run_id"], one.get("task_id")
        note = notes.get((*subject, one.get("map_index", -1))) or notes.get((*subject, -1))
        one["note_written_at"] = note and note.written_at
        one["note_author"] = note and note.author
        if note is not None:
            one["note"] = note.text
    return shown
