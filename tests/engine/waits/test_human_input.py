"""Tasks that ask a person, through the engine."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from support.dag_files import write
from support.insides import left_memory
from support.sensing import ended, states
from support.steps import workflow
from support.waiting import until

from aioflow import DAG, Client, Engine, Param, receive, run_dag, sleep, task, task_group
from aioflow.exceptions import (
    AirflowNotFoundException,
    DagDefinitionError,
    InvalidRequest,
    NotAssigned,
    ParamValidationError,
    RequestClosed,
)
from aioflow.model.notifier import BaseNotifier
from aioflow.operators import (
    ApprovalOperator,
    BashOperator,
    EmptyOperator,
    HITLBranchOperator,
    HITLEntryOperator,
    HITLOperator,
    request_input,
    wait_for_input,
)

ASK = ("d", "r", "ask")
HOUR = timedelta(hours=1)


def one_request(kind=HITLOperator, dag_options=None, **arguments):
    with DAG("d", **dag_options or {}) as dag:
        options = {"options": ["red", "green", "blue"]} if kind is HITLOperator else {}
        kind(**{"task_id": "ask", "subject": "Which?", **options, **arguments})
    return dag


async def started(engine, clock, **conf):
    run = await engine.trigger("d", conf, "r")
    await clock.advance(0)
    return run


async def history(engine):
    return [(one.try_number, one.number, one.state) for one in (await engine.input_requests(state=None)).items]


@pytest.mark.parametrize("pipelined", [False, True])
async def test_an_answer_becomes_the_xcom(home, clock, pipelined):
    form = {"litres": Param(type="integer", minimum=1), "note": "none", "due": Param(None, type=["string", "null"])}
    dag = one_request(
        subject="Paint {{ params.room }}?",
        body="Run {{ run_id }}",
        multiple=True,
        params=form,
        dag_options={"params": {"room": "hall"}, "pipelined": pipelined},
    )
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        [request] = (await engine.input_requests()).items
        assert (request.subject, request.body, list(request.params)) == ("Paint hall?", "Run r", list(form))
        assert await states(run) == {"ask": "awaiting_input"}
        assert await engine.explain(*ASK) == "Task 'ask' waits for an answer to 'Paint hall?'."

        await clock.advance(HOUR)
        done = await engine.answer(*ASK, ["blue", "red"], params={"litres": 3}, user={"id": 7, "name": "Ada"})
        assert await ended(run) == "success"
        answer = {
            "chosen_options": ["blue", "red"],
            "params_input": {"litres": 3, "note": "none", "due": None},
            "responded_at": datetime.fromtimestamp(clock.now(), UTC),
            "responded_by_user": {"id": "7", "name": "Ada"},
        }
        assert await run.xcom("ask") == answer == {name: getattr(done, name) for name in answer}
        assert (await engine.input_requests()).total == 0
        # It is never recorded as running again, so a crash cannot cost the try, and the answer with it.
        async with engine.events(since=0, kind="task") as events:
            assert [(await anext(events)).state for _ in range(3)] == ["running", "awaiting_input", "success"]


async def test_an_answer_that_does_not_fit_is_refused_and_the_request_stays(home, clock):
    dag = one_request(params={"litres": Param(type="integer", minimum=1)})
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for options, params, error, words in [
            ("Red", {"litres": 1}, InvalidRequest, "Did you mean 'red'"),
            ([["red"]], {"litres": 1}, InvalidRequest, "is not an option"),
            (None, {"litres": 1}, InvalidRequest, "No option is chosen"),
            (["red", "blue"], {"litres": 1}, InvalidRequest, "takes one option"),
            ("red", {}, ParamValidationError, "'litres' has no default"),
            ("red", {"litres": 0}, ParamValidationError, "minimum of 1"),
            ("red", {"liters": 1}, ParamValidationError, "Did you mean 'litres'"),
            ("red", {"litres": "x" * 2**20}, InvalidRequest, "limit of 1 MB"),
            ("red", ["litres"], InvalidRequest, "must be a dict"),
        ]:
            with pytest.raises(error, match=words):
                await engine.answer(*ASK, options, params=params)
        with pytest.raises(AirflowNotFoundException, match="Did you mean 'ask'"):
            await engine.answer("d", "r", "aks", "red")
        await run.check_now("ask")
        await clock.advance(HOUR)
        assert await history(engine) == [(1, 1, "waiting")]
        await engine.answer(*ASK, "red", params={"litres": 1})
        assert await ended(run) == "success"
        assert (await run.xcom("ask"))["responded_by_user"] == {"id": "anonymous", "name": "anonymous"}


async def test_of_answers_that_race_one_wins_and_the_rest_hear_who(home, clock):
    async with Engine([one_request()], home=home, clock=clock) as engine, Engine(home=home, lead=False) as follower:
        run = await started(engine, clock)
        tries = [one.answer(*ASK, colour, user=colour) for one in (follower, engine) for colour in ("red", "blue")]
        results = await asyncio.gather(*tries, return_exceptions=True)
        [winner] = [result for result in results if not isinstance(result, RequestClosed)]
        name = winner.responded_by_user["name"]
        assert sum(f"already answered by {name!r}" in str(result) for result in results) == 3
        await ended(run)
        assert (await run.xcom("ask"))["chosen_options"] == [name]


async def test_a_request_holds_no_slot_leaves_memory_and_is_answered_while_no_engine_runs(home, clock):
    told = []
    dag = one_request(notifiers=lambda context: told.append(context["run_id"]))
    async with Engine([dag], home=home, clock=clock, parallelism=1) as engine:
        await engine.trigger_many("d", [{}] * 3, run_ids=["r", "s", "t"])
        await clock.advance(HOUR)
        assert (await engine.input_requests("d")).total == 3
        await left_memory(engine)

    def answer():
        with Client(home) as client:
            assert [one.run_id for one in client.input_requests(limit=2).items] == ["r", "s"]
            client.answer(*ASK, "green")
            with pytest.raises(RequestClosed, match="already answered"):
                client.answer(*ASK, "red")

    await asyncio.to_thread(answer)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.answer("d", "s", "ask", "blue")
        for run_id, colour in (("r", "green"), ("s", "blue")):
            run = await engine.get_run("d", run_id)
            assert await ended(run) == "success"
            assert (await run.xcom("ask"))["chosen_options"] == [colour]
        assert [one.run_id for one in (await engine.input_requests()).items] == ["t"]
    assert sorted(told) == ["r", "s", "t"]


async def test_an_answer_to_a_paused_dag_outlasts_the_deadline_and_a_restart(home, clock):
    dag = one_request(defaults="red", response_timeout=HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        await started(engine, clock)
        await engine.pause("d")
        await engine.answer(*ASK, "blue")
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(2 * HOUR)
        await engine.unpause("d")
        run = await engine.get_run("d", "r")
        await ended(run)
        assert (await run.xcom("ask"))["chosen_options"] == ["blue"]


@pytest.mark.parametrize("limit", ["response_timeout", "execution_timeout"])
async def test_the_deadline_survives_a_restart_and_gives_the_defaults(home, clock, limit):
    dag = one_request(defaults="green", params={"note": "none"}, **{limit: 2 * HOUR})
    async with Engine([dag], home=home, clock=clock) as engine:
        await started(engine, clock)
        await clock.advance(HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await clock.advance(HOUR - timedelta(seconds=1))
        assert await states(run) == {"ask": "awaiting_input"}
        await clock.advance(1)
        assert await run.xcom("ask") == {
            "chosen_options": ["green"],
            "params_input": {"note": "none"},
            "responded_at": datetime.fromtimestamp(clock.now(), UTC),
            "responded_by_user": None,
        }
        with pytest.raises(RequestClosed, match="timed out at"):
            await engine.answer(*ASK, "red")


async def test_a_timeout_without_defaults_fails_the_try_and_the_retry_asks_afresh(home, clock):
    dag = one_request(response_timeout=HOUR, retries=1, retry_delay=60)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert "HITLTimeoutError" in (await run.tasks())[0].error
        await clock.advance(60)
        assert await history(engine) == [(1, 1, "timed_out"), (2, 2, "waiting")]


async def test_clearing_asks_afresh_and_an_answer_to_the_old_request_is_refused(home, clock):
    async with Engine([one_request()], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await engine.answer(*ASK, "red")
        await ended(run)
        for _ in range(2):
            await run.clear()
            await clock.advance(HOUR)
        assert await history(engine) == [(1, 1, "answered"), (2, 2, "withdrawn"), (3, 3, "waiting")]
        assert await run.xcom("ask") is None
        with pytest.raises(RequestClosed, match="its latest is number 3"):
            await engine.answer(*ASK, "blue", number=2)
        await run.cancel()
        with pytest.raises(RequestClosed, match="withdrawn"):
            await engine.answer(*ASK, "blue")
        assert (await engine.input_requests()).total == 0


async def test_only_a_named_assigned_user_may_answer(home, clock):
    dag = one_request(assigned_users=[{"id": "1", "name": "Ada"}, "bo"])
    assert "anyone with access can give that name" in next(dag.task_dict["ask"].definition_warnings())
    async with Engine([dag], home=home, clock=clock) as engine:
        await started(engine, clock)
        for user in (None, "Ada", {"id": "2", "name": "Ada"}):
            with pytest.raises(NotAssigned, match="'1', 'bo'"):
                await engine.answer(*ASK, "red", user=user)
        assert (await engine.answer(*ASK, "red", user="1")).responded_by_user == {"id": "1", "name": "Ada"}


async def test_a_notifier_finds_the_request_on_disk_and_may_answer_at_once(home, clock):
    links = []

    async def robot(context):
        link = HITLOperator.generate_link_to_ui_from_context
        links.append(link(context=context, base_url="https://flows.test/ops/", options="red"))
        with pytest.raises(ValueError, match="has no 'pink'"):
            link(context=context, options="pink")
        [request] = (await engine.input_requests()).items
        await engine.answer(*ASK, request.options[-1])

    async with Engine([one_request(notifiers=[robot])], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        assert await ended(run) == "success"
        assert (await run.xcom("ask"))["chosen_options"] == ["blue"]
    query = "map_index=-1&answer=%7B%22options%22%3A%20%5B%22red%22%5D%7D"
    assert links == [f"https://flows.test/ops/#/dags/d/runs/r/tasks/ask?{query}"]


async def test_a_notifier_that_raises_fails_the_try_and_withdraws_the_request(home, clock):
    async with Engine([one_request(notifiers=lambda context: 1 / 0)], home=home, clock=clock) as engine:
        assert await ended(await started(engine, clock)) == "failed"
        assert await history(engine) == [(1, 1, "withdrawn")]


@pytest.mark.parametrize(
    ("option", "arguments", "expected"),
    [
        ("Approve", {}, ["success", "success", "success"]),
        ("Reject", {}, ["success", "skipped", "success"]),
        ("Reject", {"ignore_downstream_trigger_rules": True}, ["success", "skipped", "skipped"]),
        ("Reject", {"fail_on_reject": True}, ["failed", "upstream_failed", "success"]),
    ],
)
async def test_approval(home, clock, option, arguments, expected):
    with DAG("d") as dag:
        ask = ApprovalOperator(task_id="ask", subject="Ship?", **arguments)
        ask >> EmptyOperator(task_id="ship") >> EmptyOperator(task_id="tell", trigger_rule="all_done")
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await engine.answer(*ASK, option)
        await ended(run)
        assert await states(run) == dict(zip(("ask", "ship", "tell"), expected, strict=True))


async def test_a_branch_follows_the_chosen_options(home, clock):
    with DAG("d") as dag:
        choice = {"options": ["By air", "sea", "road"], "options_mapping": {"By air": "air"}, "multiple": True}
        ways = [EmptyOperator(task_id=way) for way in ("air", "sea", "road")]
        HITLBranchOperator(task_id="ask", subject="How?", **choice) >> ways
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await engine.answer(*ASK, ["By air", "road"])
        await ended(run)
        assert await states(run) == {"ask": "success", "air": "success", "sea": "skipped", "road": "success"}


async def test_each_mapped_instance_asks_for_itself(home, clock):
    with DAG("d") as dag:
        form = {"price": Param(type="number")}
        HITLEntryOperator.partial(task_id="ask", params=form).expand(subject=["Tea", "Jam"])
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        with pytest.raises(InvalidRequest, match="Give the map index"):
            await engine.answer(*ASK)
        for one in (await engine.input_requests()).items:
            await engine.answer(*ASK, params={"price": ord(one.subject[0])}, map_index=one.map_index)
        await ended(run)
        assert [answer["params_input"]["price"] for answer in await run.xcom("ask")] == [ord("T"), ord("J")]


async def test_what_a_person_types_cannot_become_shell_syntax(home, clock):
    typed = "{{ ti.xcom_pull('ask').params_input.note %s}}"
    with DAG("d") as dag:
        HITLEntryOperator(task_id="ask", subject="Note?", params={"note": ""}) >> [
            BashOperator(task_id="bare", bash_command=f"echo {typed % ''}"),
            BashOperator(task_id="quoted", bash_command=f"echo {typed % '| quote '}"),
        ]
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await engine.answer(*ASK, params={"note": "a; echo b"})
        await ended(run)
        assert "comes from outside" in (await run.tries("bare"))[0].error
        assert await run.xcom("quoted") == "a; echo b"


async def test_subject_and_body_stay_text_in_a_notifiers_html(home, clock):
    pages = []

    class Page(BaseNotifier):
        template_fields = ("html",)
        template_guards = {"html": "html"}
        html = "<p>{{ task.body }}</p>"

        def notify(self, context):
            pages.append(self.html)

    dag = one_request(body="From {{ dag_run.conf.name }}", notifiers=Page())
    async with Engine([dag], home=home, clock=clock) as engine:
        await started(engine, clock, name="<i>")
    assert pages == ["<p>From &lt;i&gt;</p>"]


async def test_each_iteration_of_a_loop_asks_for_itself(home, clock):
    with DAG("d") as dag:

        @task_group
        def review():
            HITLOperator(task_id="ask", subject="Which?", options=["a", "b"])

        review.loop(max_iterations=2)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for option in "ab":
            [request] = (await engine.input_requests()).items
            await engine.answer("d", "r", request.task_id, option)
            await clock.advance(0)
        assert await ended(run) == "success"
        assert [one.chosen_options for one in (await engine.input_requests(state=None)).items] == [["a"], ["b"]]


async def test_a_person_ends_a_loop_and_the_declared_id_finds_every_iterations_request(home, clock):
    def enough():
        return request_input(subject="Enough?", options=["yes", "no"])["chosen_options"] == ["yes"]

    with DAG("d") as dag:
        task_group(lambda: EmptyOperator(task_id="work"), group_id="g").loop(max_iterations=5, until=enough)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for option in ("no", "yes"):
            [wait] = await engine.waits("d", task_id="g.enough")
            assert await engine.wait_counts("d", "r", "g.enough") == {"input": 1}
            await engine.answer("d", "r", wait.task_id, option)
            await clock.advance(0)
        assert await ended(run) == "success"
        asked = await engine.input_requests("d", task_id="g.enough", state=None)
        assert [one.task_id for one in asked.items] == ["g.enough@1", "g.enough@2"]


async def test_an_answer_to_a_task_that_no_longer_asks_says_so(home, clock):
    async with Engine([one_request()], home=home, clock=clock) as engine:
        await started(engine, clock)
    async with Engine([asking_function(lambda: 1)], home=home, clock=clock) as engine:
        await engine.answer(*ASK, "red")
        await ended(run := await engine.get_run("d", "r"))
        assert "has become a" in (await run.tasks())[0].error


async def test_a_trial_run_says_where_it_can_be_answered(caplog):
    trial = asyncio.ensure_future(one_request().test())
    await until(lambda: "waits for a person" in caplog.text)
    async with Engine(home=caplog.text.rpartition("home=")[2].strip(), lead=False) as client:
        [request] = (await client.input_requests()).items
        await client.answer("d", request.run_id, "ask", "red")
    assert (await trial).xcom("ask")["chosen_options"] == ["red"]


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        (HITLOperator, {"options": []}, "at least one entry"),
        (HITLOperator, {"options": "red"}, "a list of text"),
        (HITLOperator, {"defaults": "gren"}, "Did you mean 'green'"),
        (HITLOperator, {"defaults": ["red", "blue"]}, "multiple=True"),
        (HITLOperator, {"params": {"_options": 1}}, "reserved"),
        (HITLOperator, {"params": {"n": Param(type="int")}}, "not valid JSON Schema"),
        (HITLOperator, {"assigned_users": {"name": "Ada"}}, "does not name a user"),
        (HITLOperator, {"notifiers": "mail"}, "notifiers"),
        (HITLOperator, {"response_timeout": "1h"}, "response_timeout"),
        (ApprovalOperator, {"options": ["Yes"]}, "takes no options"),
        (HITLBranchOperator, {"options": ["a"], "options_mapping": {"b": "c"}}, "options_mapping"),
    ],
)
def test_a_wrong_declaration_names_its_task(kind, arguments, words):
    with pytest.raises(DagDefinitionError, match=f"Task 'ask'.*{words}"):
        one_request(kind, **arguments)


def asking_function(function, **arguments):
    with DAG("d") as dag:
        task(function, task_id="ask", **arguments)()
    return dag


@pytest.mark.parametrize("kind", ["def", "async", "awaited"])
async def test_request_input_replays_earlier_answers_and_runs_the_function_only_for_a_new_one(home, clock, kind):
    runs = []

    def plain():
        runs.append(1)
        first = request_input(subject="Size?", options=["S", "L"])
        second = request_input(subject="Colour?", options=["red", "blue"], defaults="blue", timeout=HOUR)
        return [first["chosen_options"], first["timedout"], second["chosen_options"], second["timedout"]]

    async def on_loop():
        return plain()

    async def awaiting():
        runs.append(1)
        first = await request_input(subject="Size?", options=["S", "L"])
        second = await request_input(subject="Colour?", options=["red", "blue"], defaults="blue", timeout=HOUR)
        return [first["chosen_options"], first["timedout"], second["chosen_options"], second["timedout"]]

    dag = asking_function(plain if kind == "def" else on_loop, execution_timeout=60)
    async with Engine([dag], home=home, clock=clock) as engine:
        await started(engine, clock)
        await clock.advance(HOUR)
        await engine.answer(*ASK, "L")
        await clock.advance(60)
    # An earlier release stored awaited requests like these.
    dag = asking_function(awaiting, execution_timeout=60) if kind == "awaited" else dag
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(HOUR)
        assert await (await engine.get_run("d", "r")).xcom("ask") == [["L"], False, ["blue"], True]
        assert await history(engine) == [(1, 1, "answered"), (1, 2, "timed_out")]
    assert len(runs) == 3


@pytest.mark.parametrize("broken", [False, True])
async def test_a_function_may_ask_from_inside_a_task_group_which_hides_no_error(home, clock, broken):
    async def one(subject):
        assert not (broken and subject == "B")
        return request_input(subject=subject, options=[subject])["chosen_options"]

    async def ask():
        async with asyncio.TaskGroup() as group:
            both = [group.create_task(one(subject)) for subject in "AB"]
        return [each.result() for each in both]

    async with Engine([asking_function(ask)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for _ in () if broken else "AB":
            await engine.answer(*ASK)
            await clock.advance(0)
        assert (await ended(run), await run.xcom("ask")) == (
            ("failed", None) if broken else ("success", [["A"], ["B"]])
        )


async def test_a_retry_of_a_function_never_gets_the_answer_of_the_failed_try(home, clock):
    def ask(ti):
        chosen = request_input(subject="Go?", options=["a", "b"])["chosen_options"]
        assert ti.try_number > 1
        return chosen

    async with Engine([asking_function(ask, retries=1, retry_delay=1)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        for option in "ab":
            await engine.answer(*ASK, option)
            await clock.advance(60)
        assert await run.xcom("ask") == ["b"]


@pytest.mark.parametrize(("subjects", "words"), [(["A", "B"], "give a fixed key="), (["A"] * 3, "its own key=")])
async def test_an_answer_is_neither_lost_nor_used_twice(home, clock, subjects, words):
    left = iter(subjects)

    def ask():
        for subject in left:
            request_input(subject=subject, options=["OK"])

    async with Engine([asking_function(ask)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await engine.answer(*ASK)
        assert await ended(run) == "failed"
        assert words in (await run.tasks())[0].error


AIRFLOW_FILE = """
from airflow.providers.standard.operators.hitl import ApprovalOperator, request_input
from airflow.sdk import DAG, BaseNotifier, Param, task

class Say(BaseNotifier):
    def notify(self, context):
        self.log.info("told %s", context["ti"].task_id)

class Audited(ApprovalOperator):
    def execute(self, context):
        self.log.info("preparing")
        super().execute(context)

    def execute_complete(self, context, event):
        return super().execute_complete(context=context, event=event)["responded_by_user"]["id"]

with DAG("d"):
    @task.branch
    def route():
        answer = request_input(subject="Where?", options=["go"], params={"n": Param(type="integer")}, notifiers=Say())
        return "left" if answer["params_input"]["n"] < 0 else "right"

    Audited(task_id="sign", subject="Sign?", notifiers=[Say()]) >> route() >> [
        task(lambda: 1, task_id=side)() for side in ("left", "right")
    ]
"""


async def test_an_airflow_file_asks_from_worker_processes(home, tmp_path):
    async with Engine(write(tmp_path / "d.py", AIRFLOW_FILE), home=home) as engine:
        await engine.unpause("d")
        async with engine.events(state="awaiting_input") as asked, asyncio.timeout(60):
            run = await engine.trigger("d", run_id="r")
            await engine.answer("d", "r", (await anext(asked)).task_id, "Approve", user="ada")
            await engine.answer("d", "r", (await anext(asked)).task_id, params={"n": -1})
        await ended(run)
        assert await states(run) == {"sign": "success", "route": "success", "left": "success", "right": "skipped"}
        assert await run.xcom("sign") == "ada"
        log = await run.log("sign")
        assert (log.count("preparing"), log.count("told sign"), log.count("ada chose 'Approve'")) == (1, 1, 1)
        assert (await run.log("route")).count("told route") == 1


@pytest.mark.parametrize("halt", ["pause", "outage"])
async def test_a_halt_lets_no_late_answer_in(home, clock, halt):
    dag = one_request(response_timeout=HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        await started(engine, clock)
        await engine.pause("d")
    async with Engine([dag] if halt == "pause" else [], home=home, clock=clock) as engine:
        await clock.advance(2 * HOUR)
        with pytest.raises(RequestClosed, match="timed out"):
            await engine.answer(*ASK, "red")


@pytest.mark.parametrize("halt", ["pause", "outage"])
@pytest.mark.parametrize("rival", ["sleep", "message"])
@pytest.mark.parametrize("winner", ["answer", "rival"])
async def test_a_halt_does_not_change_whether_an_answer_wins_a_race(home, clock, halt, rival, winner):
    async def main():
        answer = asyncio.create_task(wait_for_input(subject="Well?", options=["yes"]), name="answer")
        other = asyncio.create_task(sleep(HOUR) if rival == "sleep" else receive("stop"), name="rival")
        [first], _ = await asyncio.wait([answer, other], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([answer, other])
        await sleep(HOUR)
        return first.get_name()

    async with Engine([dag := workflow(main)], home=home, clock=clock) as engine:
        await started(engine, clock)
        await engine.pause("d") if halt == "pause" else None
    async with Engine([dag] if halt == "pause" else [], home=home, clock=clock) as engine:
        [request] = (await engine.input_requests()).items
        for turn in ("answer", "rival")[:: 1 if winner == "answer" else -1]:
            if turn == "answer":
                await engine.answer("d", "r", request.task_id, "yes")
            elif rival == "message":
                await (await engine.get_run("d", "r")).post("stop")
            await clock.advance(2 * HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.unpause("d")
        await clock.advance(2 * HOUR)
        assert await (await engine.get_run("d", "r")).xcom("main") == winner


@pytest.mark.parametrize(("answered_after", "winner"), [(HOUR / 2, "answer"), (2 * HOUR, "child")])
async def test_a_pause_does_not_change_whether_an_answer_beats_a_child_run(home, clock, answered_after, winner):
    async def nap():
        await sleep(HOUR)

    async def main():
        answer = asyncio.create_task(wait_for_input(subject="Well?", options=["yes"]), name="answer")
        other = asyncio.create_task(run_dag("child"), name="child")
        [first], _ = await asyncio.wait([answer, other], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([answer, other])
        await sleep(HOUR)
        return first.get_name()

    async with Engine([workflow(main), workflow(nap, "child")], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(20)
        await engine.pause("d")
        [request] = (await engine.input_requests()).items
        await clock.advance(answered_after)
        await engine.answer("d", "r", request.task_id, "yes")
        await clock.advance(2 * HOUR)
        await engine.unpause("d")
        await clock.advance(2 * HOUR)
        assert await run.xcom("main") == winner
