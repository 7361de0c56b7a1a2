"""Keys that only name values in a run's `conf`, as `{{ params.tenant }}` does. Jinja takes far longer to read them."""

import re
from functools import lru_cache
from typing import Any

import orjson

from aioflow.model.host import RunData
from aioflow.model.operator import BaseOperator
from aioflow.model.templates.rendering import renders_natively
from aioflow.model.values.value_size import TAG

_STEP = r"""\.[A-Za-z]\w*|\['\w+'\]|\["\w+"\]"""
_LOOKUP = re.compile(rf"\{{\{{ *(?:params|dag_run\.conf)((?:{_STEP})+) *\}}\}}", re.ASCII)


class Lookups:
    """A template that consists of such names and plain text."""

    def __init__(self, start: str, paths: list[list[str]], texts: list[str]) -> None:
        self._start = start
        self._parts = list(zip(paths, texts, strict=True))

    def read(self, run: RunData) -> str | None:
        """None unless `conf` has text or a whole number for each. Defaults and errors are left to Jinja."""
        try:
            # What only the codec can read, such as NaN, a huge integer or a tagged value, is left to Jinja too.
            conf, key = orjson.loads(run.conf), self._start
        except ValueError:
            return None
        for path, text in self._parts:
            value: Any = conf
            for name in path:
                value = value[name] if type(value) is dict and name in value and TAG not in value else None
            if type(value) is not str and type(value) is not int:
                return None
            key = f"{key}{value}{text}"
        return key


def lookups_in(template: str, task: BaseOperator) -> Lookups | None:
    """None if the template does more, or if the DAG's settings could give it another meaning."""
    dag = task.dag
    plain = dag.dialect.conf_overrides_params and not (dag.jinja_environment_kwargs or renders_natively(task))
    return _parse(template) if plain else None


@lru_cache(maxsize=1024)
def _parse(template: str) -> Lookups | None:
    pieces = _LOOKUP.split(template)
    texts, paths = pieces[::2], [re.findall(r"\w+", steps) for steps in pieces[1::2]]
    # To Jinja, `params.items` is a method.
    if re.search(r"[{\r\n]", "".join(texts)) or any(hasattr(dict, name) for path in paths for name in path):
        return None
    return Lookups(texts[0], paths, texts[1:])
