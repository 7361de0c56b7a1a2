"""`publish`: a task's progress, for whoever reads `run.updates()`."""

from typing import Any

from aioflow.exceptions import AirflowException, UnstorableValue
from aioflow.model.host import dual, running
from aioflow.model.runtime.messages import MOST_BYTES
from aioflow.model.runtime.waits import Park
from aioflow.model.values import codec


@dual
async def publish(value: Any) -> None:
    """Add a value to the run's `updates()`. It is on disk when this returns. In a `def` task, leave out `await`.

    A task that runs again, after a wait, a crash or a failure, does not repeat what it has published. From the first
    value that differs, all are new. A run takes up to 1,000,000 values, each of up to 4 MiB.
    """
    ti = running.get()
    if ti is None:
        raise AirflowException("publish() reports a task's progress, so it can be called only in a running task.")
    try:
        text = codec.encode(value, limit=MOST_BYTES)
    except UnstorableValue as error:
        raise UnstorableValue(f"The value for publish(): {error}") from None
    if ti.leaving is not None or isinstance(ti.stopping, Park):
        # It is leaving memory, and the `finally` block that calls this runs again at its real end.
        return
    ti.published += 1
    instance = ti.key._replace(task_id=ti.task.stored_id)._asdict()
    replaying = ti.journal is not None and ti.journal.replaying
    await ti.host.request("publish", number=ti.published, value=text, replaying=replaying, **instance)
