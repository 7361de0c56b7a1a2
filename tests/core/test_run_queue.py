"""The counts of a DAG's active and queued runs."""

import pytest
from support.rules import dag_of

from aioflow.core.run_queue import RunQueue


@pytest.fixture
def queue():
    queue = RunQueue()
    queue.limit = 2
    return queue


def test_a_queue_is_closed_until_it_has_a_limit():
    assert not RunQueue().is_open


def test_active_runs_use_up_the_room_and_each_gives_it_back_once(queue, rules):
    first, second = rules.trigger(dag_of("a")), rules.trigger(dag_of("a"))
    queue.activate(first)
    assert (queue.room, queue.is_open) == (1, True)
    queue.activate(second)
    assert (queue.room, queue.is_open) == (0, False)
    assert [queue.deactivate(first), queue.deactivate(first)] == [True, False]
    assert (queue.room, queue.is_open) == (1, True)


def test_a_new_run_does_not_overtake_one_that_is_queued(queue, rules):
    run = rules.trigger(dag_of("a"))
    queue.enqueue(run)
    assert (queue.room, queue.is_open) == (2, False)
    queue.dequeue(run)
    assert queue.is_open


def test_runs_that_start_on_request_always_queue(queue):
    queue.on_request = True
    assert not queue.is_open


def test_only_live_runs_are_restored(queue):
    for state, count in {"queued": 5, "running": 3, "success": 9}.items():
        queue.restore(state, count)
    assert (queue.queued, queue.active, queue.room) == (5, 3, -1)
