"""Running a test's own code, or one operator, as a task of a real engine."""

import functools

from aioflow.exceptions import AirflowException


async def run_dag(dag, home, **trigger):
    """The state, return value and log of each task."""
    from aioflow import Engine

    async with Engine([dag], home=home) as engine:
        run = await engine.trigger(dag.dag_id, **trigger)
        await run.wait()
        return {
            each.task_id: (each.state, await run.xcom(each.task_id), await run.log(each.task_id))
            for each in await run.tasks()
        }


def in_task(test):
    """Run an async test, which must take `home`, inside a task, where it has the engine's pools."""

    @functools.wraps(test)
    async def wrapper(**fixtures):
        from aioflow import DAG, task

        ended = [AirflowException("The test's task never ran.")]

        async def body():
            try:
                await test(**fixtures)
                ended.clear()
            except BaseException as error:
                ended[0] = error

        with DAG("test") as dag:
            task(body)()
        await run_dag(dag, fixtures["home"])
        if ended:
            raise ended[0]

    return wrapper
