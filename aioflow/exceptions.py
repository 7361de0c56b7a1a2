"""The errors that aioflow raises, and the ones that tasks raise to steer it."""


class AirflowException(Exception):
    """The base of aioflow's errors. Raised in a task, it fails the try like any other error."""


class AirflowSkipException(AirflowException):
    """Raise this in a task to end it as `skipped`."""


class AirflowFailException(AirflowException):
    """Raise this in a task to fail it without using its remaining retries."""


class LoopMaxIterationsExceeded(AirflowFailException):
    """A loop's `until` wants another iteration, and none is allowed."""


class AirflowSensorTimeout(AirflowException):
    """A sensor's `timeout` has passed. The task fails without a retry."""


class AirflowTaskTimeout(BaseException):
    """A try has outlasted its `execution_timeout`. `except Exception` does not catch it."""


class AirflowNotFoundException(AirflowException, LookupError):
    """No DAG, run, task, pool or connection has that name."""


class TaskNotFound(AirflowNotFoundException):
    """`dag.get_task` found no such task."""


class HITLTriggerEventError(AirflowException):
    """A request for input ended without an answer."""


class HITLTimeoutError(HITLTriggerEventError):
    """Nobody answered a request for input in time, and it has no defaults."""


class HITLRejectException(AirflowException):
    """An `ApprovalOperator` with `fail_on_reject` was rejected."""


class AirflowExternalTaskSensorException(AirflowException):
    """The base of the errors of `ExternalTaskSensor`."""


class ExternalDagNotFoundError(AirflowExternalTaskSensorException):
    """`check_existence` found no such DAG."""


class ExternalDagDeletedError(AirflowExternalTaskSensorException):
    """For files that catch it. It is never raised."""


class ExternalTaskNotFoundError(AirflowExternalTaskSensorException):
    """`check_existence` found no such task."""


class ExternalTaskGroupNotFoundError(AirflowExternalTaskSensorException):
    """`check_existence` found no such group."""


class ExternalDagFailedError(AirflowExternalTaskSensorException):
    """The awaited run is in one of `failed_states`."""


class ExternalTaskFailedError(AirflowExternalTaskSensorException):
    """An awaited task is in one of `failed_states`."""


class ExternalTaskGroupFailedError(AirflowExternalTaskSensorException):
    """A task of the awaited group is in one of `failed_states`."""


class DagDefinitionError(AirflowException, ValueError):
    """A DAG or a task is declared wrongly."""


class ArgumentError(DagDefinitionError, TypeError):
    """A DAG, an operator or a task's function is given an argument that it does not take, or lacks one."""


class DuplicateTaskIdFound(DagDefinitionError):
    """Two tasks or groups of one DAG have the same id."""


class AirflowDagCycleException(DagDefinitionError):
    """Tasks depend on each other in a circle."""


class TaskHasNoDag(DagDefinitionError, RuntimeError):
    """`task.dag` was read before the task had joined one."""


class DuplicateStateError(AirflowExternalTaskSensorException, DagDefinitionError):
    """An `ExternalTaskSensor` gives one state two meanings."""


class InvalidRequest(AirflowException, ValueError):
    """A call to the engine was refused, and nothing was changed."""


class RunConflict(InvalidRequest):
    """The run id is taken by a run with another `conf`, or the DAG has another backfill under way."""


class EditConflict(InvalidRequest):
    """A variable, connection or pool has changed since the REST call or the form that edits it had read it."""


class RunFailed(AirflowException):
    """`run.result()` found that the run has failed. `task_id` is None if no task has failed."""

    def __init__(self, message: str, task_id: str | None = None, map_index: int = -1, traceback: str = "") -> None:
        super().__init__(message)
        self.task_id, self.map_index, self.traceback = task_id, map_index, traceback
        if traceback:
            self.add_note(traceback)


class RunEnded(InvalidRequest):
    """`run.post` was called on a run that has ended, so no task could take the message."""


class RequestClosed(InvalidRequest):
    """The request for input has been answered, has timed out, or has been withdrawn or replaced."""


class NotAssigned(InvalidRequest):
    """The answer does not come from one of the request's `assigned_users`."""


class NotAllowed(InvalidRequest):
    """The role of whoever is acting does not allow the change."""


class ParamValidationError(InvalidRequest):
    """A run's `conf`, or a person's answer, does not fit the `params`."""


class UnstorableValue(InvalidRequest, TypeError):
    """A value has a type, size or depth that the store does not take.

    A `conf` or a signal's payload may have 16 MB, and an XCom 256 MB. Each may be nested 100 deep.

    It is also raised if the database refuses a row, as for a constraint that someone has added. What shared that row's
    commit stands, such as the runs that a task's asset updates started. So add no constraints to these tables.
    """


class StoreError(AirflowException):
    """The store cannot be opened or read."""


class SchemaTooNew(StoreError):
    """The store was written by a later release."""


class StoreDamaged(StoreError):
    """The store's file is corrupt. Unlike other faults of the store, this one does not pass.

    The file is left as it is, and the engine dies at its next write. A backup reads every table, so regular ones find
    damage early.
    """


class UnusableHome(StoreError):
    """The home is not a folder that this user can make or enter."""


class HomeInUse(StoreError):
    """Another engine leads this home, and this one was told not to follow."""


class EngineStopped(AirflowException, RuntimeError):
    """The engine is not running."""


class MissingExtra(AirflowException, ImportError):
    """A feature needs a library that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs aioflow's {extra!r} extra. "
            f'Install it from your aioflow checkout or git URL, for example: pip install ".[{extra}]"'
        )


class WorkerLost(AirflowException):
    """A Dask worker, or the way to it, was lost during a try. `on_interrupt` decides what follows."""


class RemoteError(Exception):
    """Stands in for an exception that was raised in another process, or before a restart."""
