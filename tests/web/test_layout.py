import random
from itertools import combinations

import pytest

from aioflow import DAG, TaskGroup, chain
from aioflow.operators import EmptyOperator
from aioflow.web.layout import lay_out


def apart(a, b):
    return a.x + a.width <= b.x or b.x + b.width <= a.x or a.y + a.height <= b.y or b.y + b.height <= a.y


def inside(a, b):
    return b.x <= a.x and a.x + a.width <= b.x + b.width and b.y <= a.y and a.y + a.height <= b.y + b.height


@pytest.mark.parametrize("seed", range(12))
def test_boxes_never_overlap_and_stay_in_their_groups(seed):
    chance = random.Random(seed)
    with DAG("random") as dag:
        groups = [None]
        for number in range(seed % 4 * 2):
            groups.append(TaskGroup(f"g{number}", parent_group=chance.choice(groups)))
        tasks = []
        for number in range(90):
            task = EmptyOperator(task_id=f"t{number}" * chance.randint(1, 9), task_group=chance.choice(groups))
            chance.sample(tasks, min(len(tasks), chance.randint(0, seed % 3 + 1))) >> task
            tasks.append(task)
    drawing = lay_out(dag.describe())
    boxes = {box.id: box for box in drawing.boxes if box.kind != "block"}
    assert all(apart(a, b) for a, b in combinations((boxes[task.task_id] for task in tasks), 2))
    assert all(box.x >= 0 <= box.y and box.x + box.width <= drawing.width for box in drawing.boxes)
    for task in tasks:
        for group in (box for box in drawing.boxes if box.kind == "open"):
            assert (inside if task.task_id.startswith(f"{group.id}.") else apart)(boxes[task.task_id], group)
    assert {edge[:2] for edge in drawing.edges} == {(t.task_id, d) for t in tasks for d in t.downstream_task_ids}
    if groups == [None]:
        assert all(boxes[edge.source].x < boxes[edge.target].x for edge in drawing.edges)


def test_a_folded_group_takes_its_tasks_edges():
    with DAG("folded") as dag:
        with TaskGroup("group") as group:
            EmptyOperator(task_id="a"), EmptyOperator(task_id="b")
        group >> EmptyOperator(task_id="after")
    drawing = lay_out(dag.describe(), {"group"})
    assert [box[:2] for box in drawing.boxes] == [("group", "folded"), ("after", "task")]
    assert [edge[:2] for edge in drawing.edges] == [("group", "after")]


def test_a_long_chain_with_shortcuts_stays_small():
    with DAG("long") as dag:
        tasks = [EmptyOperator(task_id=f"t{number}") for number in range(2000)]
        chain(*tasks)
        tasks[:-2] >> tasks[-1]
    assert sum(len(edge.path) for edge in lay_out(dag.describe()).edges) < 500 * len(tasks)
