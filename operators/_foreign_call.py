"""Run as a script by another Python, which may be old and lack aioflow: calls one function, and saves what it gives."""

import __future__

import importlib
import linecache
import os
import sys
import traceback
import types


def _restore(saved):  # type: ignore[no-untyped-def]
    kind, value, zone = saved
    if kind != "moment":
        return value
    try:
        import pendulum
    except ImportError:
        return value
    return pendulum.instance(value).in_timezone(zone) if zone else pendulum.instance(value)


def main(folder, serializer_name):  # type: ignore[no-untyped-def]
    import asyncio

    serializer = importlib.import_module(serializer_name)
    with open(os.path.join(folder, "call"), "rb") as file:
        reader = getattr(serializer, "Unpickler", importlib.import_module("pickle").Unpickler)
        call = type("Reader", (reader,), {"persistent_load": staticmethod(_restore)})(file).load()
    source, filename = call["source"], call["filename"]
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    module = sys.modules["aioflow_task"] = types.ModuleType("aioflow_task")
    module.__dict__["virtualenv_string_args"] = call["string_args"]
    try:
        # Annotations may name things that exist only in the DAG file.
        exec(compile(source, filename, "exec", __future__.annotations.compiler_flag), module.__dict__)
        result = getattr(module, call["name"])(*call["args"], **call["kwargs"])
        if asyncio.iscoroutine(result):
            result = asyncio.run(result)
        outcome = serializer.dumps(("returned", result), 4)
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
        names = [kind.__name__ for kind in type(error).__mro__]
        outcome = serializer.dumps(("raised", (names, str(error))), 4)
    with open(os.path.join(folder, "outcome"), "wb") as saved:
        saved.write(outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])  # type: ignore[no-untyped-call]
