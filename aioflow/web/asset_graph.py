"""Assets and the DAGs between them, drawn by the layout that draws a DAG's tasks."""

from collections.abc import Iterable, Mapping
from typing import Any

from aioflow.engine.api.assets import AssetInfo
from aioflow.web.layout import lay_out


def draw_assets(assets: Iterable[AssetInfo]) -> dict[str, Any]:
    """Updates may go round in a circle. The layout then draws the edge that closes it from right to left."""
    nodes: dict[str, dict[str, Any]] = {}
    downstream: dict[str, dict[str, None]] = {}
    reading = []

    def dag(dag_id: str) -> str:
        nodes.setdefault(name := f"dag {dag_id}", {"kind": "dag", "label": dag_id, "uri": None, "updated_at": None})
        return name

    for number, asset in enumerate(assets):
        name = f"asset {number}"
        for dag_id in asset.producers:
            downstream.setdefault(dag(dag_id), {})[name] = None
        kind = "alias" if asset.is_alias else "asset"
        nodes[name] = {"kind": kind, "label": asset.name, "uri": asset.uri, "updated_at": asset.updated_at}
        downstream[name] = dict.fromkeys(map(dag, (*asset.consumers, *asset.readers)))
        reading += [(name, dag(dag_id)) for dag_id in asset.readers if dag_id not in asset.consumers]
    # What is connected stays together, as a group whose frame is not drawn.
    component = _components(nodes, downstream)
    plain = {"label": "", "parent": None, "mapped": False, "tooltip": "", "operator": ""}
    groups = [plain | {"group_id": name} for name in set(component.values())]
    # The two spaces leave room for a box's round ends.
    tasks = [
        plain
        | {"task_id": name, "label": f"{node['label']}  "}
        | {"group": component[name], "downstream": list(downstream.get(name, ()))}
        for name, node in nodes.items()
    ]
    drawing, only_reads = lay_out({"tasks": tasks, "groups": groups, "edge_labels": []}), set(reading)
    return {
        "width": drawing.width,
        "height": drawing.height,
        "nodes": [
            nodes[box.id] | {"x": box.x, "y": box.y, "width": box.width, "height": box.height}
            for box in drawing.boxes
            if box.id in nodes
        ],
        "links": [{"path": edge.path, "only_reads": edge[:2] in only_reads} for edge in drawing.edges],
    }


def _components(nodes: Iterable[str], downstream: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """For each node, a name that it shares with all that it is connected to."""
    neighbours = {name: list(downstream.get(name, ())) for name in nodes}
    for name, below in downstream.items():
        for other in below:
            neighbours[other].append(name)
    component: dict[str, str] = {}
    for first in neighbours:
        reached = [first]
        while reached:
            if (name := reached.pop()) not in component:
                component[name] = f"around {first}"
                reached += neighbours[name]
    return component
