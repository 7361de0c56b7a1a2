"""The reference, as Markdown: the API from docstrings, the commands from their help, and REST from OpenAPI.

It reads the imported objects and not the source, since most public names are exported lazily.
"""

import enum
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

import aioflow
from aioflow import web
from aioflow.cli import airflow_commands
from aioflow.cli.main import main

# Each page's title, and where its names are: all that a module exports, or those after the colon.
API = {
    "dags": (
        "DAGs and tasks",
        "model.taskflow:result,Task,TaskGroupFunction",
        "model.mapped_operator:OperatorPartial",
        "model.retry_policy:ExceptionRetryPolicy,RetryRule,RetryAction,ChainRetryPolicy,RetryPolicy,RetryDecision",
        "model.deadline:DeadlineAlert,DeadlineReference,DeadlineCallback,BaseDeadlineReference",
        "model.notifier:BaseNotifier",
        "model.priority:PriorityWeightStrategy",
        "model.options:OperatorOptions,SensorOptions",
    ),
    "runtime": (
        "Inside a task",
        "model.dag_run:DagRun",
        "model.runtime.state_store:StateStore,AssetStateStore",
        "model.assets.inlet_events:InletEvents",
        "model.process:run_process",
        "connections",
        "secrets",
        "model.templates.macros",
    ),
    "engine": ("Engine and runs", "web:create_app", "metrics", "tracing", "store.conditions:Condition"),
    "operators": ("Operators", "operators", "operators.resumable:ResumableJobMixin", "operators.kubernetes:Secret"),
    "sensors": ("Sensors", "sensors", "model.watchers:SharedStreamProducer,reject_shared_stream_event"),
    "hooks": ("Hooks", "hooks", "model.host:dual"),
    "timetables": ("Timetables", "timetables"),
    "partitions": ("Partitions", "partitions"),
    "testing": ("Testing", "testing:ThrowawayEngine,Fake,in_turn,VirtualClock", "pytest_plugin", "airflow:install"),
    "errors": (
        "Errors",
        "exceptions",
        "model.templates.injection_guard:UnsafeConf",
        "connections.http:HttpError,HttpStatusError,HttpUnreachable,HttpTooLarge",
    ),
}
# The page for a name of `aioflow` itself, by where it is defined. The first match counts.
TOP_LEVEL = {
    "exceptions": "errors",
    "model.runtime.(task_info|input_forms)": "engine",
    "model.runtime.dag_test": "testing",
    "model.runtime.resources": "dags",
    "model.support.access": "engine",
    "model.(runtime|settings|durable)": "runtime",
    "model|operators": "dags",
    "": "engine",
}
FIRST = ("DAG", "dag", "task", "BaseOperator", "Engine", "Run", "Client", "Context", "TaskInstance", "BaseSensor")
# These classes, and all of the model's, also have methods that only the engine calls. So those for users are listed.
METHODS = {
    "DAG": "test param add_result get_task roots leaves topological_sort warnings describe",
    "task": "run_if skip_if",
    "Task": "override partial expand expand_kwargs",
    "TaskGroupFunction": "override partial expand expand_kwargs loop",
    "BaseOperator": "execute output partial on_kill defer as_setup as_teardown render_template run",
    "OperatorPartial": "expand expand_kwargs",
    "XComArg": "map zip concat",
    "TaskInstance": "xcom_pull xcom_push idempotency_key note log log_url on_stop on_end get_previous_ti",
    "DagRun": "find get_task_instance get_task_instances get_previous_dagrun",
    "LoopContext": "result previous trajectory resumes_from_index region_id",
    "StateStore": "get set delete clear",
    "DagTestResult": "xcom log",
    "Variable": "get aget set update setdefault delete",
    "Connection": "get_hook get_uri extra_dejson as_json",
    "RetryPolicy": "evaluate",
    "PriorityWeightStrategy": "get_weight",
    "BaseSensor": "poke",
    "SharedSensor": "watch judge",
    "Check": "ask describe lane time_limit subscribe",
    "BaseTrigger": "serialize run on_kill cleanup",
    "BaseEventTrigger": "shared_stream_key open_shared_stream filter_shared_stream create_shared_stream_producer",
    "SharedStreamProducer": "open_stream advance aclose",
    "Timetable": "next_dagrun_info next_dagrun_info_v2 infer_manual_data_interval",
    "PartitionMapper": "to_downstream",
    "Window": "to_upstream",
    "WaitPolicy": "is_satisfied is_satisfied_by_keys",
    "VirtualClock": "time advance jump settle",
    "Client": "close",
    **dict.fromkeys(["Cell", "Condition", "DagStructure", "Events", "ExternalTaskMarker", "PythonSensor"], ""),
}


class Entry(NamedTuple):
    page: str
    module: str
    name: str
    thing: Any


def exported(module: Any) -> list[str]:
    defined = (name for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__)
    return list(getattr(module, "__all__", None) or (name for name in defined if not name.startswith("_")))


@functools.cache
def entries() -> list[Entry]:
    found = {}
    for name in aioflow.__all__:
        thing = getattr(aioflow, name)
        page = next(page for where, page in TOP_LEVEL.items() if re.match(rf"aioflow\.({where})", thing.__module__))
        found[name] = Entry(page, "aioflow", name, thing)
    for page, (_, *sources) in API.items():
        for source in sources:
            path, _, names = source.partition(":")
            module = importlib.import_module(f"aioflow.{path}")
            for name in names.split(",") if names else exported(module):
                if source != "model.templates.macros" or name.islower():
                    found.setdefault(name, Entry(page, module.__name__, name, getattr(module, name)))
    return sorted(found.values(), key=lambda entry: (*FIRST, entry.name).index(entry.name))


def text_of(thing: Any) -> str:
    """Its own docstring, with its constructor's. One that is inherited or made up by Python does not count."""
    texts = [thing.__doc__]
    if inspect.isclass(thing):
        own = vars(thing)
        texts = [own.get("__doc__"), own["__init__"].__doc__ if "__init__" in own else None]
        texts = [text for text in texts if not (text or "").startswith(f"{thing.__name__}(")]
    return "\n\n".join(inspect.cleandoc(text) for text in texts if text)


def signature(name: str, thing: Any) -> str:
    if isinstance(thing, enum.EnumType):
        return "\n".join(f"{name}.{member.name} = {member.value!r}" for member in thing)
    if isinstance(thing, property | functools.cached_property) or not callable(thing):
        return ""
    try:
        found = inspect.signature(thing.__init__ if "__init__" in getattr(thing, "__dict__", ()) else thing)
    except (TypeError, ValueError):
        return ""
    parts, starred = [], False
    for one in (one for one in found.parameters.values() if one.name not in ("self", "cls")):
        if one.kind is one.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= one.kind in (one.KEYWORD_ONLY, one.VAR_POSITIONAL)
        parts.append(as_written(str(one)))
    start = f"{'await ' * inspect.iscoroutinefunction(thing)}{name}("
    end = ")" if inspect.isclass(thing) else as_written(str(found.replace(parameters=())))[1:]
    line = start + ", ".join(parts) + end
    return line if len(line) <= 88 else "\n".join([start, *(f"    {part}," for part in parts), end])


def as_written(text: str) -> str:
    """Types and defaults by their short names, and `...` for an object that has none."""
    for pattern, plain in (
        (r"\*<class '([\w.]+)'>", r"Unpack[\1]"),
        (r"<class '([\w.]+)'>|<function (\w+) at \w+>|<([A-Z]\w+\.\w+): [^<>]*>", r"\1\2\3"),
        (r"<[^<>]*>", "..."),
        (r"ForwardRef\('([^']*)'[^)]*\)", r"\1"),
        (r"\b(?:aioflow|collections|typing|datetime|pathlib|os)(?:\.\w+)*\.(?=\w)|[~+](?=[A-Z])", ""),
    ):
        text = re.sub(pattern, plain, text)
    return text


def methods(entry: Entry) -> dict[str, Any]:
    kind = entry.thing if inspect.isclass(entry.thing) else type(entry.thing)
    if entry.name in METHODS:
        names = METHODS[entry.name].split()
    elif kind.__module__.startswith(("aioflow.model.", "aioflow.client")):
        names = []
    else:
        described = {id(other.thing) for other in entries() if other.thing is not kind}
        elsewhere = {base for parent in kind.__mro__ if id(parent) in described for base in parent.__mro__}
        own = [base for base in kind.__mro__ if re.match(r"aioflow\.(?!model)", base.__module__)]
        own = [base for base in own if base not in elsewhere]
        names = [name for base in own for name in vars(base) if not name.startswith("_")]
    found = {name: getattr(kind, name) for name in names}
    found = {name: one for name, one in found.items() if inspect.isroutine(one) or isinstance(one, property)}
    # An operator's undocumented methods only override its base's, and a record's are its fields.
    whole = entry.name in METHODS or entry.page in ("hooks", "engine")
    return {
        name: one
        for name, one in found.items()
        if (whole or one.__doc__) and name not in getattr(kind, "_fields", ()) and not inspect.isbuiltin(one)
    }


def section(level: int, name: str, *paragraphs: str) -> str:
    heading = f"{'#' * level} `{name}` {{#{name.replace(' ', '-')}}}"
    return "\n\n".join(filter(None, (heading, *paragraphs)))


def fenced(code: str, language: str = "py") -> str:
    return code and f"```{language}\n{code}\n```"


def api_page(page: str) -> Iterator[str]:
    title, *sources = API[page]
    yield f"# {title}"
    first_names: dict[int, str] = {}
    introduced = {f"aioflow.{source}" for source in sources}
    for entry in (entry for entry in entries() if entry.page == page):
        if entry.module in introduced:
            introduced.remove(entry.module)
            # A module's first line only names it, and the rest is about all of its names.
            yield text_of(importlib.import_module(entry.module)).partition("\n\n")[2]
        if (first := first_names.setdefault(id(entry.thing), entry.name)) != entry.name:
            yield section(2, entry.name, f"Another name for `{first}`.")
            continue
        named = {id(other.thing): other.name for other in reversed(entries())}
        bases = [f"`{named[id(base)]}`" for base in getattr(entry.thing, "__bases__", ()) if id(base) in named]
        place = f"In `{entry.module}`." + (f" Based on {' and '.join(bases)}." if bases else "")
        yield section(2, entry.name, fenced(signature(entry.name, entry.thing)), text_of(entry.thing), f"*{place}*")
        for name, method in methods(entry).items():
            yield section(3, f"{entry.name}.{name}", fenced(signature(name, method)), text_of(method))


def commands(command: click.Command = main, path: str = "aioflow") -> Iterator[tuple[str, click.Command]]:
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def command_section(level: int, path: str, command: click.Command) -> str:
    context = click.Context(command)
    usage = " ".join([path, *command.collect_usage_pieces(context)])
    records = filter(None, (one.get_help_record(context) for one in command.params if isinstance(one, click.Option)))
    options = "\n".join(f"- `{flags}`{': ' * bool(text)}{text}" for flags, text in records)
    if path == "aioflow serve":
        settings = inspect.signature(aioflow.Engine).parameters
        variables = [f"`AIOFLOW_{one.name.upper()}`" for one in command.params if one.envvar or one.name in settings]
        options += f"\n\nThese variables set the options of the same names: {', '.join(variables)}."
    return section(level, path, fenced(usage, "text"), inspect.cleandoc(command.help or ""), options)


def cli_page() -> Iterator[str]:
    yield "# Command line"
    for path, command in commands():
        yield command_section(max(2, len(path.split())), path, command)
    yield "## Airflow's commands"
    yield text_of(airflow_commands)
    for name, command in airflow_commands.commands.commands.items():
        yield command_section(3, f"aioflow {name}", command)


def rest_page() -> Iterator[str]:
    document = web.create_app(aioflow.Engine(), token="only for the document").openapi()
    yield "# REST API"
    yield text_of(web).partition("\n\n")[2]
    by_tag: dict[str, list[str]] = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            query = [one["name"] for one in operation.get("parameters", ()) if one["in"] == "query"]
            shape = re.search(r"#/components/schemas/([\w-]+)", str(operation.get("requestBody")))
            body = document["components"]["schemas"][shape[1]].get("properties", ()) if shape else ()
            lists = {"Query": query, "Body": body, "Role": [operation["x-role"]] if "x-role" in operation else ()}
            by_tag.setdefault(operation.get("tags", ["Other"])[0], []).extend(
                [
                    f"### {operation['summary'].capitalize()}",
                    fenced(f"{method.upper()} {path}", "text"),
                    operation.get("description", ""),
                    *(f"{what}: `{'`, `'.join(names)}`." for what, names in lists.items() if names),
                ]
            )
    for tag, paragraphs in by_tag.items():
        yield f"## {tag}"
        yield from paragraphs


@functools.cache
def pages() -> dict[str, str]:
    """The text of each page, by its path in the site."""
    parts = {page: api_page(page) for page in API} | {"cli": cli_page(), "rest": rest_page()}
    return {f"reference/{page}.md": "\n\n".join(filter(None, text)) + "\n" for page, text in parts.items()}


@functools.cache
def anchors() -> dict[str, str]:
    """Where each name, method and command is described."""
    return {
        name: f"{path}#{anchor}"
        for path, text in pages().items()
        for name, anchor in re.findall(r"^#+ `(.*)` \{#(.*)\}$", text, re.MULTILINE)
    }
