"""What starts a run, checked and turned into stored text."""

import reprlib
from collections.abc import Mapping
from typing import Any, Protocol

from aioflow.exceptions import InvalidRequest, UnstorableValue
from aioflow.model.values import codec


class Model(Protocol):
    """A Pydantic model."""

    def model_dump(self) -> Any: ...


Conf = Mapping[str, Any] | Model


def id_of(dag: Any) -> str:
    if callable(dag):
        raise InvalidRequest(f"Give a DAG or its id, not {dag!r:.80}. If that is a @dag function, call it first.")
    dag_id: str = getattr(dag, "dag_id", dag)
    return dag_id


def encode_conf(conf: Any) -> str:
    if hasattr(conf, "model_dump"):
        conf = conf.model_dump(mode="json", by_alias=True)
    if not isinstance(conf, Mapping) or not all(isinstance(name, str) for name in conf):
        raise InvalidRequest(f'conf must be a dict with text keys, such as {{"id": 7}}, not {reprlib.repr(conf):.80}.')
    return encode_input("conf", conf)


def encode_input(what: str, value: Any, limit: int = codec.MAX_INPUT_BYTES) -> str:
    try:
        return codec.encode(value, limit=limit)
    except UnstorableValue as error:
        raise UnstorableValue(f"{what}: {error}") from None
