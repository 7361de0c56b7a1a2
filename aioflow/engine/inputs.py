"""What callers hand to the engine, checked and turned into stored text."""

from collections.abc import Mapping
from typing import Any, Protocol

from aioflow.exceptions import InvalidRequest, UnstorableValue
from aioflow.model import codec

MAX_INPUT_BYTES = 16 * 2**20


class Model(Protocol):
    """A Pydantic model."""

    def model_dump(self) -> Any: ...


Conf = Mapping[str, Any] | Model


def encode_conf(conf: Any) -> str:
    if hasattr(conf, "model_dump"):
        conf = conf.model_dump(mode="json", by_alias=True)
    if not isinstance(conf, Mapping) or not all(isinstance(name, str) for name in conf):
        raise InvalidRequest(f'conf must be a dict with text keys, such as {{"id": 7}}, not {conf!r:.80}.')
    return encode_input("conf", conf)


def encode_input(what: str, value: Any) -> str:
    try:
        text = codec.encode(value)
    except UnstorableValue as error:
        raise UnstorableValue(f"{what}: {error}") from None
    if len(text) > MAX_INPUT_BYTES:
        raise UnstorableValue(
            f"{what} is over the limit of {MAX_INPUT_BYTES >> 20} MB. Put the data elsewhere, and pass its address."
        )
    return text
