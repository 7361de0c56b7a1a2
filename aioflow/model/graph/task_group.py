"""Task groups: a shared prefix, shared `default_args`, and one end for many edges."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aioflow.exceptions import DagDefinitionError
from aioflow.model.arguments import mapping
from aioflow.model.graph import scope
from aioflow.model.graph.edges import Node, link
from aioflow.model.graph.setup_teardown import first_of, last_of
from aioflow.model.support.names import check_id, hint, split_number

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.loop import LoopTaskGroup
    from aioflow.model.mapping import Expansion
    from aioflow.model.operator import BaseOperator

Child = TypeVar("Child", bound=Node)


class TaskGroup(Node):
    """Tasks made in its `with` block get the prefix `group_id.` and its `default_args`. It can stand beside `>>`."""

    expansion: "Expansion | None" = None
    """What this group, or one around it, is mapped over."""
    loop_group: "LoopTaskGroup | None" = None
    """The loop that this group is, or is in."""

    def __init__(
        self,
        group_id: str | None,
        prefix_group_id: bool = True,
        parent_group: "TaskGroup | None" = None,
        dag: "DAG | None" = None,
        default_args: Mapping[str, Any] | None = None,
        tooltip: str = "",
        ui_color: str = "CornflowerBlue",
        ui_fgcolor: str = "#000",
        add_suffix_on_collision: bool = False,
        group_display_name: str = "",
        doc_md: str | None = None,
    ) -> None:
        self.prefix_group_id = prefix_group_id
        self.default_args = mapping("default_args", default_args or {})
        self.tooltip = tooltip
        self.ui_color = ui_color
        self.ui_fgcolor = ui_fgcolor
        self.group_display_name = group_display_name
        self.doc_md = doc_md
        self.children: dict[str, BaseOperator | TaskGroup] = {}
        self.group_id = self._name = group_id
        self.parent_group: TaskGroup | None = None
        self._above: list[Node] = []
        if group_id is None and dag is not None and not hasattr(dag, "task_group"):
            self.dag: DAG = dag
            return
        name = check_id("group_id", group_id)
        parent = parent_group or scope.open_group(dag)
        if parent is None:
            raise DagDefinitionError(f"Group {name!r} is in no DAG. Create it inside `with DAG(...):`, or pass dag=.")
        if dag is not None and parent.dag is not dag:
            raise DagDefinitionError(f"Group {name!r} and its parent_group are in different DAGs. Leave out dag=.")
        self.dag, self.parent_group, self.expansion = parent.dag, parent, parent.expansion
        self.loop_group = parent.loop_group
        self._name = parent.free_name(name) if add_suffix_on_collision else name
        self.group_id = parent.child_id(self._name)
        self.dag.claim_id(self.group_id)
        parent.children[self.group_id] = self.dag.task_group_dict[self.group_id] = self

    def __repr__(self) -> str:
        return f"<TaskGroup: {self.group_id}>"

    def __enter__(self) -> Self:
        scope.enter(self)
        return self

    def __exit__(self, *error: object) -> None:
        scope.leave()

    def __iter__(self) -> "Iterator[BaseOperator]":
        """Every task in the group and in the groups inside it."""
        groups = [self]
        for group in groups:
            for child in group.children.values():
                if isinstance(child, TaskGroup):
                    groups.append(child)
                else:
                    yield child

    def iter_tasks(self) -> "Iterator[BaseOperator]":
        return iter(self)

    def __getitem__(self, label: str) -> "BaseOperator | TaskGroup":
        child_id = self.child_id(label)
        if child_id not in self.children:
            raise KeyError(f"Group {self.group_id!r} holds no {child_id!r}.{hint(child_id, self.children)}")
        return self.children[child_id]

    get_child_by_label = __getitem__

    @property
    def dag_id(self) -> str:
        return self.dag.dag_id

    @property
    def is_root(self) -> bool:
        return self.group_id is None

    @property
    def node_id(self) -> str | None:
        return self.group_id

    @property
    def label(self) -> str | None:
        return self.group_display_name or self._name

    @property
    def task_group(self) -> "TaskGroup | None":
        return self.parent_group

    def has_task(self, task: "BaseOperator") -> bool:
        return task in iter(self)

    def child_id(self, label: str) -> str:
        return f"{self.group_id}.{label}" if self.prefix_group_id and self.group_id else label

    def free_name(self, name: str) -> str:
        """The name, or else `name__N` with the number after the highest in use."""
        if not self.dag.uses_id(self.child_id(name)):
            return name
        stem, _ = split_number(name)
        return f"{stem}__{self.dag._last_numbers.get(self.child_id(stem), 0) + 1}"

    def add(self, task: Child) -> Child:
        """Move a task into this group. It keeps its id."""
        if isinstance(task, TaskGroup):
            raise DagDefinitionError(
                f"Group {task.group_id!r} cannot be moved. Create it inside {self.group_id!r}, or pass parent_group=."
            )
        for member in task.roots:
            if member._dag is None:
                self.dag.add_task(member)
            old = member.task_group
            if old is None or old.dag is not self.dag or old.parent_group not in (None, self.parent_group):
                raise DagDefinitionError(f"Task {member.task_id!r} is already in another group or DAG.")
            del old.children[member.task_id]
            self._hold(member)
        return task

    def _hold(self, task: "BaseOperator") -> None:
        if self.expansion is not None:
            self.expansion.apply_to(task)
        if self.loop_group is not None:
            task.loop_group = self.loop_group
        task.task_group = self
        self.children[task.task_id] = task

    def inherited_default_args(self) -> dict[str, Any]:
        """The DAG's `default_args`, overridden by each group's down to this one."""
        outer = self.dag.default_args if self.parent_group is None else self.parent_group.inherited_default_args()
        return {**outer, **self.default_args} if self.default_args else outer

    @property
    def roots(self) -> "list[BaseOperator]":
        return first_of(list(self))

    @property
    def leaves(self) -> "list[BaseOperator]":
        """The last tasks that are not teardowns, so that what follows the group does not wait for its clean-up."""
        members = {task.task_id: task for task in self}
        work = {task_id for task_id, task in members.items() if not task.is_teardown}
        ends = last_of(list(members.values()))
        seen = {task.task_id for task in ends}
        for end in ends:
            for task_id in sorted(members.keys() & (end.upstream_task_ids - seen)) if end.is_teardown else ():
                seen.add(task_id)
                above = members[task_id]
                if above.is_teardown or (not above.is_setup and work.isdisjoint(above.downstream_task_ids)):
                    ends.append(above)
        return [task for task in ends if not task.is_teardown]

    def get_roots(self) -> "Iterator[BaseOperator]":
        return iter(self.roots)

    def get_leaves(self) -> "Iterator[BaseOperator]":
        return iter(self.leaves)

    def _follow(self, above: Sequence[Node]) -> None:
        self._above += above

    def _precede(self, below: Sequence[Node]) -> None:
        if self.dag.dialect.empty_group_passes_edges and next(iter(self), None) is None:
            link(self._above, below)
