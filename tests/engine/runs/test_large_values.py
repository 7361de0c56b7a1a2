"""Large and binary XComs in the store: what is written, and that it comes back after a restart."""

import asyncio
import random
import threading
from functools import partialmethod

import pytest
from cryptography.fernet import Fernet
from support.insides import left_memory, stored_rows, stored_value
from support.single_run import run_once
from support.waiting import until

from aioflow import DAG, Engine, run_dag, sleep, task
from aioflow.model.values.value_size import PIECE
from aioflow.secrets import masking
from aioflow.sensors import SignalSensor

BINARY = random.Random(1).randbytes(100_000)
STORED = "SELECT length(result) + length(xcom), length(data) FROM large_xcoms WHERE task_id = 'give'"


async def pass_on(home, clock, value, beside=None, **options):
    """What the store holds of the value, what a task gets after a restart, and the XComs."""
    taken = []

    @task(**options)
    async def give(ti):
        if beside is not None:
            ti.xcom_push("beside", beside)
        return value

    @task
    async def take(given):
        taken.append(given)

    with DAG("d") as dag:
        given = give()
        given >> SignalSensor(task_id="go", name="go") >> take(given)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance()
        await left_memory(engine)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.send("go")
        run = await engine.get_run("d", "r")
        assert await run.wait() == "success"
        [sizes] = await stored_rows(engine, STORED)
        return tuple(sizes), taken[0], await engine.xcoms(run, "give")


async def test_bytes_are_stored_as_they_are(home, clock):
    (text, binary), taken, xcoms = await pass_on(home, clock, [BINARY], beside=BINARY[:5000])
    assert text < 400 and binary == len(BINARY) + 5000
    assert taken == [BINARY] and xcoms == {"return_value": [BINARY], "beside": BINARY[:5000]}


async def test_bytes_beside_a_small_result_are_kept(home, clock):
    assert (await pass_on(home, clock, 1, beside=BINARY))[2] == {"return_value": 1, "beside": BINARY}


async def test_a_frame_keeps_its_types_and_is_stored_as_binary(home, clock):
    pandas = pytest.importorskip("pandas")
    kinds = pandas.Categorical(["b", "a"] * 1000, categories=["z", "b", "a"], ordered=True)
    frame = pandas.DataFrame({"x": [n / 7 for n in range(2000)], "kind": kinds, "name": "é", "n": range(2000)})
    (text, binary), taken, _ = await pass_on(home, clock, frame)
    assert text < 200 and binary > 4096
    pandas.testing.assert_frame_equal(taken, frame)


@pytest.mark.parametrize("length", [2000, PIECE * 2])
async def test_the_items_of_multiple_outputs_are_stored_once(home, clock, length):
    value = {"n": 1, "text": "x" * length, "pair": (1, "y" * 100), "data": BINARY if length > PIECE else b""}
    (text, binary), taken, xcoms = await pass_on(home, clock, value, multiple_outputs=True)
    assert length < text < length + 1000 and binary == len(value["data"])
    assert taken == value and xcoms == {"return_value": value, **value}


@pytest.mark.parametrize("multiple_outputs", [False, True])
async def test_a_secret_across_two_pieces_encrypts_the_value_with_its_bytes(home, clock, multiple_outputs):
    masking.register(secret := "across-two-pieces-81f3")
    value = {"text": "x" * (PIECE - 10) + secret, "data": BINARY}
    _, taken, xcoms = await pass_on(home, clock, value, multiple_outputs=multiple_outputs)
    assert taken == xcoms["return_value"] == value and xcoms.get("data", BINARY) == BINARY
    async with Engine(home=home) as engine:
        result, others = (await stored_rows(engine, "SELECT result, xcom FROM large_xcoms"))[0]
        assert result[0] == "!" and secret[:10] not in others


async def test_a_secret_in_binary_data_encrypts_it(home, clock):
    masking.register(secret := "inside-the-bytes-77c2")
    value = BINARY + secret.encode()
    (_, binary), taken, _ = await pass_on(home, clock, value)
    assert (binary, taken) == (0, value)


async def test_a_large_secret_is_encrypted_and_decrypted_off_the_loop_in_pieces(home, clock, monkeypatch):
    masking.register(secret := "in-a-large-value-0e41")
    calls = []

    def note(self, real, data):
        calls.append((real.__name__, threading.current_thread(), len(data)))
        return real(self, data)

    for real in Fernet.encrypt, Fernet.decrypt:
        monkeypatch.setattr(Fernet, real.__name__, partialmethod(note, real))
    value = [secret, BINARY * 25]
    assert (await pass_on(home, clock, value))[1] == value
    assert {name for name, _, _ in calls} == {"encrypt", "decrypt"}
    assert all(thread is not threading.current_thread() and size < 2 * PIECE for _, thread, size in calls)


async def test_an_undo_gets_a_binary_result_after_a_restart(home, clock):
    undone = []

    async def delete(result):
        undone.append(result)

    with DAG("d") as dag:
        task(lambda: BINARY, task_id="upload", undo=delete)() >> SignalSensor(task_id="go", name="go")
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await run.cancel()
        assert (await run.wait(), undone) == ("failed", [BINARY])


@pytest.mark.sqlite
async def test_a_checkpoint_that_was_put_off_for_a_huge_value_needs_no_further_commit(home, monkeypatch):
    monkeypatch.setattr("aioflow.store.sqlite._HUGE_VALUE", 2**20)
    with DAG("d") as dag:
        task(lambda: BINARY * 20, task_id="give")()
    async with Engine([dag], home=home) as engine:
        assert await (await engine.trigger("d")).wait() == "success"
        await until(lambda: (home / "aioflow.db").stat().st_size > len(BINARY) * 20)


async def test_bytes_pass_through_worker_processes_and_mappings(home, tmp_path):
    (file := tmp_path / "flow.py").write_text(
        "from aioflow import DAG, task\n"
        "@task(runner='process')\n"
        "def make(n): return bytes([n]) * 5000\n"
        "@task(runner='process')\n"
        "def join(parts): return b''.join(parts)\n"
        "@task(runner='process')\n"
        "def pull(ti): return ti.xcom_pull('join', include_prior_dates=True)\n"
        "with DAG('d'): join(make.expand(n=[0, 255])) >> pull()\n"
    )
    async with Engine(file, home=home) as engine:
        run = await engine.trigger("d")
        assert await run.wait() == "success"
        assert await run.xcom("pull") == b"\0" * 5000 + b"\xff" * 5000
        assert await stored_value(engine, "SELECT sum(length(data)) FROM large_xcoms") == 30_000


async def test_a_large_result_is_encoded_off_the_loop_and_a_small_one_on_it(home):
    threads = []

    class Noting:
        def serialize(self):
            threads.append(threading.current_thread())

        @staticmethod
        def deserialize(data, version):
            return None

    @task
    async def give(length):
        return {"text": "x" * length, "noting": Noting()}

    with DAG("d") as dag:
        give(10) >> give(PIECE * 2)
    assert (await run_once(dag, home)).state == "success"
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


class Heavy:
    """A large value that notes the threads in which it is rebuilt."""

    threads = []

    def serialize(self):
        return "x" * PIECE * 2

    @classmethod
    def deserialize(cls, data, version):
        cls.threads.append(threading.current_thread())
        return len(data)


@task
async def heavy():
    return Heavy()


@task
async def several():
    return ["y" * PIECE, Heavy(), "z"]


@task
async def use(given):
    return given


@task
async def fail():
    raise ValueError


@task
async def await_step():
    return await heavy()


@task
async def give_to_step():
    return await use(Heavy())


@task
async def await_child():
    return await run_dag("child")


WAYS_TO_READ = {
    "a template": lambda: heavy() >> use("{{ ti.xcom_pull('heavy') }}"),
    "an item of a mapping": lambda: use.expand(given=several()),
    "a mapped task's result": lambda: use.expand(given=heavy.expand_kwargs([{}])),
    "a step's result": await_step,
    "a step's argument": give_to_step,
    "a child run's result": await_child,
    "an undo's argument": lambda: heavy.override(undo=use)() >> fail(),
}


@pytest.mark.parametrize("way", WAYS_TO_READ)
async def test_a_large_value_is_decoded_off_the_loop_however_it_is_read(home, monkeypatch, way):
    monkeypatch.setattr(Heavy, "threads", [])
    with DAG("d") as dag:
        WAYS_TO_READ[way]()
    with DAG("child") as child:
        heavy()
    async with Engine([dag, child], home=home) as engine:
        run = await engine.trigger(dag)
        await run.wait()
        assert {each.state for each in await run.tasks() if each.task_id != "fail"} == {"success"}
    assert len(Heavy.threads) == 1 and threading.current_thread() not in Heavy.threads


async def test_a_large_answer_wins_its_race_though_it_takes_longer_to_decode(home, clock):
    winners, answered = [], asyncio.Event()

    @task
    async def light():
        await answered.wait()

    @task
    async def main():
        rivals = [asyncio.ensure_future(call) for call in (heavy(), light())]
        done, _ = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        winners.append([rival in done for rival in rivals])
        await asyncio.wait(rivals)
        await sleep(3600)

    with DAG("d") as dag:
        main()
    async with Engine([dag], home=home, clock=clock) as engine:
        async with engine.events(state="success") as successes:
            run = await engine.trigger(dag)
            await anext(successes)
        answered.set()
        await clock.advance(3601)
        assert await run.wait() == "success"
    assert winners == [[True, False]] * 2
