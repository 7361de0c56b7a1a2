"""Callbacks with template fields, such as a message to send when a task fails."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from aioflow.model.host import dual
from aioflow.model.runtime.invoke import call
from aioflow.model.runtime.pending import without_blocking
from aioflow.model.runtime.task_log import OPERATOR_LOGGER
from aioflow.model.templates.provider_guards import guard_provider_fields
from aioflow.model.templates.rendering import render_value


class BaseNotifier:
    """Pass an instance as any `on_*_callback`. A subclass defines `notify`, with `def` or `async def`.

    Its `template_fields` see the task's context and `exception`.
    """

    template_fields: Sequence[str] = ()
    template_ext: Sequence[str] = ()
    template_guards: Mapping[str, str] = {}
    awaitable = True
    context: Any = None
    log = OPERATOR_LOGGER

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        guard_provider_fields(cls)

    def __init__(self, context: Any = None) -> None:
        self.context = context

    def notify(self, context: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define notify(self, context).")

    @dual
    async def __call__(self, context: Any) -> None:
        ti = context["ti"]
        rendered = await without_blocking(ti.host, self._rendered, context)
        await call(ti, rendered.notify, context)

    def render(self, value: Any, context: Any, field: str = "") -> Any:
        """Render a value as if it were in that field. Templates also see the notifier's own fields."""
        ti = context["ti"]
        owner = copy.copy(ti.task)
        owner.template_ext, owner.template_guards = self.template_ext, self.template_guards
        names = {name: getattr(self, name) for name in self.template_fields}
        names |= {name: context[name] for name in ("exception", "reason") if name in context}
        return render_value(value, ti, task=owner, field=field, names=names)

    def _rendered(self, context: Any) -> Self:
        # One instance serves every run.
        rendered = copy.copy(self)
        self._do_render_template_fields(rendered, self.template_fields, context)
        return rendered

    # Providers' notifiers call these two.

    def _do_render_template_fields(self, parent: Any, template_fields: Iterable[str], context: Any, *_: Any) -> None:
        for name in template_fields:
            setattr(parent, name, self.render(getattr(parent, name), context, name))

    def get_template_env(self, dag: Any = None) -> Any:
        return dag and dag.get_template_env()
