"""A step's error as stored text. Its caller always gets one that is rebuilt from that, so a replay sees the same."""

from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aioflow.exceptions import RemoteError
from aioflow.model.support.importing import portable_name
from aioflow.model.values import codec, stored_objects

# The key of the XCom that holds it.
ERROR = "step_error"
_LARGEST_PART = 2**20
# In the caller these would end the whole loop, or pass for its own cancellation.
_NOT_PASSED_ON = (SystemExit, KeyboardInterrupt, CancelledError, GeneratorExit)


def encode_error(error: BaseException) -> str:
    """Its classes, its message, and those of its arguments and attributes that can be stored."""
    if isinstance(error, _NOT_PASSED_ON):
        error = RemoteError(f"The step raised {error!r}.")
    try:
        message = str(error)
    except Exception:
        message = ""
    classes = [stored_objects.name_of(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    attributes = {name: text for name, value in vars(error).items() if (text := _text(value))}
    args: Any = error.args
    if isinstance(error, OSError) and error.filename is not None:
        args = (*args[:2], str(error.filename))
    inner = list(map(encode_error, error.exceptions)) if isinstance(error, BaseExceptionGroup) else []
    return codec.encode([classes, message[:_LARGEST_PART], _text(args), attributes, inner])


def decode_error(text: str) -> BaseException:
    """Of the nearest class that this process has. Its constructor is not called, since that may take anything."""
    classes, message, args, attributes, inner = codec.decode(text)
    args = codec.decode_with_classes(args) if args else (message,)
    if inner:
        args = (message.rpartition(" (")[0], list(map(decode_error, inner)))
    for kind in filter(None, map(_class_named, classes)):
        for variant in _variants(kind, message):
            with suppress(Exception):
                error = variant.__new__(variant, *args)
                next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *args)  # type: ignore[misc]
                vars(error).update({name: codec.decode_with_classes(part) for name, part in attributes.items()})
                if str(error) == message:
                    return error
    return RemoteError(message)


def _variants(kind: type[BaseException], message: str) -> Iterator[type[BaseException]]:
    yield kind
    # Its message is made from something that could not be stored.
    names = {"__str__": lambda _: message, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    with suppress(Exception):
        yield type(kind.__name__, (kind,), names)


def _text(value: Any) -> str:
    try:
        return codec.encode(value, note_classes=True, limit=_LARGEST_PART)
    except Exception:
        return ""


def _class_named(name: str) -> type[BaseException] | None:
    found = stored_objects.class_named(name)
    if found is None:
        # One that is defined inside a function. The latest is the likeliest.
        kinds: list[type] = [BaseException]
        for kind in kinds:
            kinds += kind.__subclasses__()
        named = (kind for kind in reversed(kinds) if portable_name(f"{kind.__module__}:{kind.__qualname__}") == name)
        found = next(named, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None
