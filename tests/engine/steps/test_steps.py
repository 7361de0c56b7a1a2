import asyncio
import itertools
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import anyio
import pytest
from pydantic import BaseModel
from support import insides
from support.faults import PowerCut, on_commit
from support.steps import started, states, workflow

from aioflow import (
    DAG,
    AirflowSkipException,
    Engine,
    EngineStopped,
    Message,
    RunFailed,
    per_attempt,
    receive,
    sleep,
    task,
    task_group,
)
from aioflow.exceptions import AirflowTaskTimeout, HITLTimeoutError, InvalidRequest
from aioflow.operators import request_input, wait_for_input

HOUR = 3600


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code = code
        self.connection = object()


class Reply(BaseModel):
    text: str


@dataclass
class Point:
    x: int


@pytest.fixture
def calls():
    return []


@pytest.fixture
def double(calls):
    @task
    async def double(n):
        calls.append(n)
        return n * 2

    return double


async def test_steps_are_rows_with_logs_and_events_and_may_be_nested_gathered_or_threads(home, clock, double):
    @task
    def blocking(n, ti):
        ti.log.info("adding to %s", n)
        return n + 1

    @task
    async def both(n):
        return await asyncio.gather(double(n), blocking(n=n))

    async def main():
        async with asyncio.TaskGroup() as group:
            first = group.create_task(both(3))
        return [*first.result(), await double(10)]

    async with (
        Engine([workflow(main)], home=home, clock=clock, parallelism=1) as engine,
        engine.events(state="success") as events,
    ):
        run = await started(engine, clock)
        assert await run.result() == [6, 4, 20]
        ids = ["main", "main:both.1", "main:both.1:double.1", "main:both.1:blocking.2", "main:double.2"]
        assert list((await states(run)).items()) == [(name, "success") for name in ids]
        assert "adding to 3" in await run.log(ids[3])
        assert await run.xcom("main:double.2") == 20
        assert {(await anext(events)).task_id for _ in ids} == set(ids)


async def test_a_task_leaves_memory_and_replays_without_repeating_a_step(home, clock, calls, double):
    unwound = []

    async def main():
        try:
            first = await double(1)
            await sleep(timedelta(hours=1))
            return first + await double(2)
        finally:
            unwound.append(True)
            await double(9)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        assert (calls, unwound, insides.runs_in_memory(engine)) == ([1], [True], 0)
        assert await states(run) == {"main": "deferred", "main:double.1": "success", "main:sleep.2": "deferred"}
        assert "waits for the end of a sleep" in await engine.explain("d", "r")
    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await clock.advance(HOUR - 61)
        assert calls == [1]
        await clock.advance(1)
        assert (await run.result(), calls) == (6, [1, 2, 9])
        assert [each.try_number for each in await run.tries("main")] == [1]
        assert await run.log("main") == ""


async def test_a_step_has_its_own_retries_and_key_and_its_caller_may_be_away_meanwhile(home, clock):
    keys = []

    @task(retries=2, retry_delay=HOUR)
    async def flaky(n, ti, idempotency_key):
        keys.append(idempotency_key)
        assert n or ti.try_number == 3
        return ti.try_number

    async def main(idempotency_key):
        return [await flaky(0), await flaky(1), await flaky(1), idempotency_key]

    for _ in range(3):
        async with Engine([workflow(main)], home=home, clock=clock) as engine:
            run = await started(engine, clock)
            await clock.advance(HOUR - 100)
            assert not insides.runs_in_memory(engine)
            await clock.advance(100)
            if len(keys) > 3:
                *tries, own = await run.result()
    assert tries == [3, 1, 1]
    assert len(set(keys[:3])) == 1
    assert len({*keys, own}) == 4


@pytest.mark.parametrize(
    "error",
    [
        Declined("visa", code=51),
        KeyError("id"),
        FileNotFoundError(2, "No such file", "a.csv"),
        ValueError(object),
        ExceptionGroup("two", [KeyError(1), Declined("x", code=2)]),
    ],
)
async def test_a_replay_gets_the_same_error(home, clock, error):
    seen = []

    @task
    async def broken():
        raise error

    async def main():
        try:
            await broken()
        except type(error) as caught:
            seen.append((str(caught), getattr(caught, "code", None), getattr(caught, "errno", None)))
        await sleep(HOUR)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert await run.wait() == "success"
    assert seen == [(str(error), getattr(error, "code", None), getattr(error, "errno", None))] * 2


async def test_values_keep_their_types_and_a_step_cannot_change_its_callers(home, clock):
    @task
    async def echo(*values, also):
        values[0].append("changed")
        return Reply(text=also), *values[1:]

    async def main():
        mine = ["{{ ds }}"]
        given = await echo(mine, Point(1), {1: 2}, also="{{ ds }}")
        await sleep(HOUR)
        assert given == (Reply(text="{{ ds }}"), Point(1), {1: 2})
        return mine

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert await run.result() == ["{{ ds }}"]


async def test_a_skip_and_a_timeout_reach_the_caller_and_a_caught_failure_stops_nothing(home, clock):
    @task
    async def skips():
        raise AirflowSkipException

    @task(execution_timeout=5)
    async def hangs(ti):
        await ti.host.sleep(HOUR)

    async def main():
        with pytest.raises(AirflowSkipException):
            await skips()
        with pytest.raises(AirflowTaskTimeout):
            await hangs()

    async with Engine([workflow(main, dag_options={"fail_fast": True})], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(5)
        assert await run.wait() == "success"


async def test_execution_timeout_covers_the_time_out_of_memory(home, clock):
    async def main():
        await receive("never")

    async with Engine([workflow(main, execution_timeout=HOUR)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert await states(run) == {"main": "failed", "main:receive.1": "skipped"}
        assert "execution_timeout" in (await run.tasks())[0].error


async def test_messages_are_taken_once_in_order_and_a_timeout_gives_none(home, clock):
    async def main():
        taken = []
        while message := await receive("a", "b", timeout=HOUR):
            assert isinstance(message, Message)
            taken.append([message.name, message.payload])
        return taken

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for number, name in enumerate("abcba"):
            await run.post(name, number)
            await clock.advance(number * 100)
        assert "a message named 'a' or 'b'" in await engine.explain("d", "r", "main")
        await clock.advance(HOUR)
        assert await run.result() == [["a", 0], ["b", 1], ["b", 3], ["a", 4]]


@pytest.mark.parametrize("away", [0, 60])
async def test_a_race_has_one_winner_for_good_and_the_loser_takes_no_message(home, clock, away):
    winners = []

    async def main():
        rivals = {asyncio.create_task(receive(name)) for name in ("paid", "cancel")}
        (winner,), (loser,) = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        winners.append(winner.result().name)
        await sleep(HOUR)
        return (await receive("paid", "cancel")).name

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(away)
        await asyncio.gather(run.post("cancel"), run.post("paid"))
        await clock.advance(HOUR)
        assert (winners, await run.result()) == (["cancel", "cancel"], "paid")


async def test_of_two_messages_that_came_while_it_could_not_run_the_first_wins(home, clock):
    async def main():
        rivals = [asyncio.create_task(receive(name)) for name in ("paid", "cancel")]
        (winner,), _ = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        return winner.result().name

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        await engine.pause("d")
        await run.post("cancel")
        await run.post("paid")
    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        await engine.unpause("d")
        assert await (await engine.get_run("d", "r")).result() == "cancel"


async def test_mapped_instances_share_a_mailbox_and_each_has_its_own_steps(home, clock, double):
    @task
    async def each(n):
        return await double((await receive("job")).payload)

    with DAG("d") as dag:
        each.expand(n=range(3))
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        await asyncio.gather(*(run.post("job", n) for n in (1, 2, 3)))
        assert await run.result() == [2, 4, 6]
        assert await run.xcom("each:1:double.2") == 4


@pytest.mark.parametrize("plain", ["task", asyncio.timeout, anyio.fail_after, anyio.move_on_after])
async def test_a_task_with_plain_work_under_way_stays_in_memory(home, clock, plain):
    starts, done = [], asyncio.Event()

    async def main():
        starts.append(True)
        if plain is asyncio.timeout:
            async with plain(HOUR):
                return (await receive("stop")).name
        if plain != "task":
            with plain(HOUR):
                return (await receive("stop")).name
        rivals = [asyncio.create_task(each) for each in (receive("stop"), done.wait())]
        await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(24 * HOUR)
        assert (await states(run))["main"] == "running"
        await run.post("stop") if plain != "task" else done.set()
        assert (await run.wait(), starts) == ("success", [True])


@pytest.mark.parametrize("library", [asyncio, anyio])
async def test_a_task_group_that_only_waits_leaves_memory(home, clock, library):
    async def main():
        async with asyncio.TaskGroup() if library is asyncio else anyio.create_task_group() as group:
            for seconds in (HOUR, 2 * HOUR):
                group.create_task(sleep(seconds)) if library is asyncio else group.start_soon(sleep, seconds)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        assert not insides.runs_in_memory(engine)
        await clock.advance(2 * HOUR)
        assert await run.wait() == "success"


async def test_a_changed_argument_fails_the_task_and_names_the_step(home, clock, calls, double):
    numbers = itertools.count()

    async def main():
        try:
            await double(next(numbers))
            await sleep(HOUR)
        except Exception:
            await double(-1)

    async with Engine([workflow(main, retries=3)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        with pytest.raises(RunFailed, match=r"other arguments than 'main:double\.1'"):
            await run.result()
    assert calls == [0]


async def test_cancelling_a_run_stops_its_steps_and_starts_none_from_finally(home, clock, calls, double):
    @task
    async def slow(ti):
        await ti.host.sleep(HOUR)

    async def main():
        try:
            await asyncio.gather(slow(), sleep(HOUR))
        finally:
            await double(1)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await run.cancel()
        await clock.advance(0)
        assert await states(run) == {"main": "failed", "main:slow.1": "skipped", "main:sleep.2": "skipped"}
        assert (calls, await engine.waits()) == ([], [])


async def test_a_steps_end_shares_a_commit_with_the_next_ones_start(home, clock, double):
    async def main():
        for n in range(50):
            await double(n)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        await (await started(engine, clock)).result()
        assert await insides.count(engine, "events") <= 54


async def test_many_gathered_steps_replay_in_the_order_in_which_they_ended(home, clock, calls, double):
    orders = []

    async def main():
        order = [await each for each in asyncio.as_completed([double(n) for n in range(300)])]
        orders.append(order)
        await sleep(HOUR)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        await run.result()
    assert orders[0] == orders[1]
    assert sorted(calls) == list(range(300))


async def test_a_request_for_input_mixes_with_other_calls(home, clock, calls, double):
    async def main():
        try:
            await double(1)
            answer = await request_input(subject="Go?", options=["yes", "no"])
            await sleep(HOUR)
            return answer["chosen_options"]
        finally:
            await double(2)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert calls == [1]
        await engine.answer("d", "r", "main", "yes")
        await clock.advance(HOUR)
        assert (await run.result(), calls) == (["yes"], [1, 2])


async def test_a_request_that_is_not_awaited_parks_all_of_them(home, clock):
    async def ask():
        return request_input(subject="Go?", options=["yes"])["chosen_options"]

    async def main():
        return await asyncio.gather(sleep(HOUR), ask(), return_exceptions=True)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        await engine.answer("d", "r", "main", "yes")
        assert await run.result() == [None, ["yes"]]


async def test_a_retry_asks_afresh_and_may_go_another_way(home, clock, calls, double):
    async def main():
        await double(0)
        answer = request_input(subject="Which?", options=["1", "2"])
        assert await double(int(*answer["chosen_options"])) == 4

    async with Engine([workflow(main, retries=1)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for option in "12":
            await engine.answer("d", "r", "main", option)
            await clock.advance(HOUR)
        assert (await run.wait(), calls) == ("success", [0, 1, 2])


@pytest.mark.parametrize("winner", ["answer", "message"])
@pytest.mark.parametrize("is_step", [False, True])
async def test_a_request_can_race_a_message_across_a_restart(home, clock, winner, is_step):
    async def ask():
        return (await request_input(subject="Go?", options=["yes"]))["chosen_options"]

    approve = task(ask) if is_step else ask

    async def main():
        approval, stop = asyncio.create_task(approve()), asyncio.create_task(receive("stop"))
        await asyncio.wait([approval, stop], return_when=asyncio.FIRST_COMPLETED)
        return approval.result() if approval.done() else "stopped"

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        await started(engine, clock)
    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await clock.advance(HOUR)
        [request] = (await engine.input_requests()).items
        await (engine.answer("d", "r", request.task_id, "yes") if winner == "answer" else run.post("stop"))
        assert await run.result() == (["yes"] if winner == "answer" else "stopped")
        assert (await engine.input_requests()).items == []


async def test_an_awaited_request_is_a_step_whose_answer_outlasts_a_retry_and_whose_timeout_is_caught(home, clock):
    told = []

    async def main(ti):
        answers = []
        with suppress(HITLTimeoutError):
            while True:
                answer = await request_input(subject="More?", options=["a", "b"], timeout=HOUR, notifiers=told.append)
                answers += answer["chosen_options"]
        assert ti.try_number == 2
        return answers, await asyncio.gather(task(ask)("x"), ask("y"), ask("z"))

    async def ask(subject):
        return (await request_input(subject=subject, options=["OK"]))["timedout"]

    dag = workflow(main, dag_options={"default_args": {"retries": 1, "retry_delay": 1}})
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for number, option in enumerate("ab", 1):
            await clock.advance(60)
            assert not insides.runs_in_memory(engine)
            assert (await engine.answer("d", "r", "main", option)).task_id == f"main:request_input.{number}"
        await clock.advance(3 * HOUR)
        with pytest.raises(InvalidRequest, match="awaits several requests"):
            await engine.answer("d", "r", "main")
        for request in (await engine.input_requests()).items:
            await engine.answer("d", "r", request.task_id)
        assert await run.result() == (["a", "b"], [False] * 3)
    # The code had not gone on from the timeout, so the retry asked that one again.
    assert len(told) == 4


async def test_a_sensor_or_a_command_can_be_a_step_and_callbacks_fire(home, clock):
    began, told = clock.now(), []

    @task.sensor(poke_interval=600, mode="reschedule")
    async def late():
        return clock.now() >= began + HOUR

    @task.bash(on_success_callback=lambda context: told.append(context["ti"].task_id))
    def shout(word):
        return f"echo {word}"

    async def main():
        await late()
        return await shout("hi")

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        await started(engine, clock)
    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        await clock.advance(HOUR)
        assert await (await engine.get_run("d", "r")).result() == "hi"
        await insides.callbacks_done(engine)
    assert told == ["main:shout.2"]


async def test_each_iteration_of_a_loop_has_its_own_steps(home, clock, double):
    @task
    async def work(loop):
        await sleep(HOUR)
        return await double(loop.index)

    with DAG("d") as dag:
        task_group(lambda: work(), group_id="g").loop(max_iterations=2)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(2 * HOUR)
        first, second = await run.xcom("g.work")
        assert second == first + 2
        assert [step.task_id for step in (await run.steps("g.work")).items] == ["g.work@2:sleep.1", "g.work@2:double.2"]


async def test_a_pause_starts_no_step_and_a_trial_run_has_steps_too(home, clock, calls, double):
    async def main(params):
        await sleep(params.get("seconds", 0))
        return await double(1)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock, seconds=10)
        await engine.pause("d")
        await clock.advance(HOUR)
        assert (calls, "is paused" in await engine.explain("d", "r", "main")) == ([], True)
        await engine.unpause("d")
        assert await run.result() == 2
    assert (await workflow(main).test()).state == "success"


async def test_a_task_past_its_most_calls_fails(home, clock, monkeypatch):
    insides.set_limits(monkeypatch, durable_calls=20)

    async def main():
        while True:
            await sleep(0)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        with pytest.raises(RunFailed, match="has made 20 durable calls"):
            await (await started(engine, clock)).result()


async def test_a_task_that_gets_further_between_crashes_is_not_blamed_for_them(home, clock, monkeypatch):
    failing = False

    async def commit(number, write):
        if failing:
            raise PowerCut
        await write()

    async def main():
        return [(await receive("next")).payload for _ in range(25)]

    on_commit(monkeypatch, commit)
    for number in range(25):
        failing = False
        with suppress(EngineStopped, PowerCut):
            async with Engine([workflow(main)], home=home, clock=clock) as engine:
                run = await started(engine, clock)
                await run.post("next", number)
                await clock.advance(0)
                failing = True
                await engine.pause("d")
    failing = False
    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        assert await (await engine.get_run("d", "r")).result() == list(range(25))


@task
async def nothing(*arguments):
    pass


@task
async def recurse():
    await recurse()


def in_a_thread():
    nothing()


async def with_a_resource(db):
    await sleep(1)


async def asks_with_a_resource(db):
    await request_input(subject="Go?", options=["yes"])


async def forgets_await():
    nothing()


async def passes_a_client():
    await nothing(object())


async def wants_a_process():
    await nothing.override(runner="process")()


async def sleeps_for_text():
    await sleep("an hour")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (in_a_thread, "only in an `async def` task"),
        (with_a_resource, "Move the resource into a step"),
        (asks_with_a_resource, "Move the resource into a step"),
        (forgets_await, "not awaited"),
        (passes_a_client, "An argument of the step 'nothing'"),
        (wants_a_process, "is for a worker process"),
        (sleeps_for_text, "sleep's duration"),
        (recurse.function, "nested too deep"),
    ],
)
async def test_a_call_that_cannot_work_says_why(home, clock, function, words):
    async with Engine(
        [workflow(function)], home=home, clock=clock, resources={"db": per_attempt(asyncio.Lock)}
    ) as engine:
        with pytest.raises(RunFailed, match=words):
            await (await started(engine, clock)).result()


async def test_a_durable_call_outside_a_task_says_so():
    with pytest.raises(Exception, match="only while a task runs"):
        await sleep(1)
    with pytest.raises(Exception, match="only inside a running"):
        await nothing()


@pytest.mark.parametrize("is_durable", [True, False])
async def test_requests_may_be_gathered(home, clock, is_durable):
    async def main():
        ask = wait_for_input if is_durable else request_input
        answers = await asyncio.gather(*[ask(subject=name, options=["yes"]) for name in "ab"])
        return [answer["chosen_options"] for answer in answers]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        for asker in ("main:request_input.2", "main:request_input.1") if is_durable else ("main", "main"):
            await engine.answer("d", "r", asker, "yes")
            await clock.advance(HOUR)
        assert await run.result() == [["yes"], ["yes"]]
