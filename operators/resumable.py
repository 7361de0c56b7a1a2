"""For operators that start a job elsewhere: a retry goes back to the job, and does not start another."""

from abc import ABC, abstractmethod
from typing import Any

from aioflow.model.defaults import with_defaults
from aioflow.model.runtime.context import instance_of


class ResumableJobMixin(ABC):
    """Put it before `BaseOperator`, and return `execute_resumable(context)` from a `def execute`.

    It keeps an outside job's id in `task_state_store`. A retry goes back to a job that is active, takes the result of
    one that has succeeded, and otherwise submits another.
    """

    external_id_key = "remote_job_id"
    """Where the job's id is kept in `task_state_store`."""

    @with_defaults
    def __init__(self, *, durable: bool = True, **kwargs: Any) -> None:
        """Without `durable`, each try submits a job."""
        super().__init__(**kwargs)
        self.durable = durable

    def execute_resumable(self, context: Any) -> Any:
        ti = instance_of(context)
        store = ti.context["task_state_store"]
        if self.durable and (job := store.get(self.external_id_key)):
            status = self.get_job_status(job, context)
            ti.log.info("An earlier try submitted job %s, which is %s", job, status)
            if self.is_job_active(status):
                # Airflow does not call `get_job_result` after going back to a running job.
                return self.poll_until_complete(job, context)
            if self.is_job_succeeded(status):
                return self.get_job_result(job, context)
        job = self.submit_job(context)
        if self.durable and job is not None:
            store.set(self.external_id_key, job)
        self.poll_until_complete(job, context)
        return self.get_job_result(job, context)

    @abstractmethod
    def submit_job(self, context: Any) -> Any:
        """Start the job, and give its id."""

    @abstractmethod
    def get_job_status(self, external_id: Any, context: Any) -> str: ...

    @abstractmethod
    def is_job_active(self, status: str) -> bool: ...

    @abstractmethod
    def is_job_succeeded(self, status: str) -> bool: ...

    @abstractmethod
    def poll_until_complete(self, external_id: Any, context: Any) -> Any:
        """Block until the job has ended, and raise if it failed."""

    @abstractmethod
    def get_job_result(self, external_id: Any, context: Any) -> Any: ...
