"""What the tests of durable calls share."""

from aioflow import DAG, task


def workflow(function, dag_id="d", dag_options=None, **options):
    """A DAG whose one task, `main`, runs this function."""
    with DAG(dag_id, **dag_options or {}) as dag:
        task(function, task_id="main", **options)()
    return dag


async def started(engine, clock, run_id="r", dag_id="d", **conf):
    run = await engine.trigger(dag_id, conf, run_id)
    await clock.advance(0)
    return run


async def states(run):
    return {each.task_id: each.state for each in await run.tasks()}
