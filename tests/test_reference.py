"""The reference names everything that is public, and a setting has one name as argument, flag and variable."""

import ast
import enum
import inspect
import re
import typing
from pathlib import Path

import pytest
import reference
from click.testing import CliRunner
from support.embedding import single
from support.insides import config_of

import aioflow
from aioflow import Client, Engine, Run, exceptions
from aioflow.cli.main import COMMANDS, main
from aioflow.engine.api.front_ends import period
from aioflow.testing import ThrowawayEngine

ARGUMENTS = set(inspect.signature(Engine).parameters)
NOT_PLAIN = {"dags", "resources", "secrets", "on_death", "clock"}
SERVE_ONLY = {"work", "retain", "lead"}
SAMPLES = {"queues": "gpu=tcp://dask:1", "retain": "3d", "trust_conf": "yes", "lead": "no", "base_url": "http://a.test"}


def entry(name):
    page = reference.pages()[reference.anchors()[name].partition("#")[0]]
    return page.partition(f"# `{name}` ")[2].partition("\n#")[0]


def words(text):
    return set(re.findall(r"[\w-]+", text))


def methods_of(name):
    return {found.partition(".")[2] for found in reference.anchors() if found.startswith(f"{name}.")}


def test_every_exported_name_and_error_is_listed():
    errors = {name for name, kind in vars(exceptions).items() if inspect.isclass(kind) and name[0] != "_"}
    errors = {name for name in errors if issubclass(vars(exceptions)[name], BaseException)}
    assert {*aioflow.__all__, *errors} - set(reference.anchors()) == set()


def test_every_entry_is_described():
    assert [found.name for found in reference.entries() if not reference.text_of(found.thing)] == []


@pytest.mark.parametrize("kind", [Engine, Run])
def test_every_method_is_listed_with_its_arguments(kind):
    assert shown(kind) - {"dag_id", "run_id"} == methods_of(kind.__name__)
    for name in shown(kind):
        if inspect.isfunction(method := getattr(kind, name)):
            _, *parameters = inspect.signature(method).parameters
            assert set(parameters) <= words(entry(f"{kind.__name__}.{name}")), name


def test_every_command_and_option_is_listed():
    for name in COMMANDS:
        command = main.get_command(None, name)
        parts = {f"{name} {word}": part for word, part in getattr(command, "commands", {}).items()}
        for path, part in (parts | {name: command}).items():
            options = [parameter for parameter in part.params if parameter.param_type_name == "option"]
            assert {flag for option in options for flag in option.opts} <= words(entry(f"aioflow {path}"))


def test_the_help_cuts_no_summary_short_and_shows_no_bounds():
    assert "..." not in CliRunner().invoke(main, ["--help"]).output.partition("Options:")[2]
    assert "<=" not in CliRunner().invoke(main, ["logs", "--help"]).output


def test_the_periods_that_the_help_suggests_are_accepted():
    suggested = re.findall(r"(?:uch as|as in) (\d+[a-z]+)", reference.pages()["reference/cli.md"])
    assert len(suggested) > 3
    assert all(period(text) for text in suggested)


def shown(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


async def test_instances_show_only_what_is_documented(home):
    async with ThrowawayEngine([single()]) as engine:
        assert shown(await engine.trigger("one")) <= methods_of("Run") | {"dag_id", "run_id"}
    assert shown(Engine()) <= methods_of("Engine")
    assert shown(Client(home)) - shown(Engine()) == {"close"}
    assert shown(engine) - shown(Engine()) == {"advance", "clock", "finish", "restart"}


def given_by(kind):
    """The annotations of its fields, and of what its public methods and properties return."""
    hints = typing.get_type_hints(kind)
    yield from (hint for name, hint in hints.items() if not name.startswith("_"))
    for name in shown(kind) | {"__anext__"}:
        member = getattr(kind, name, None)
        if inspect.isfunction(function := getattr(member, "fget", member)):
            yield typing.get_type_hints(function).get("return")


def test_all_that_the_engine_returns_is_exported():
    found, hints = set(), [Engine]
    while hints:
        hint = hints.pop()
        hints += typing.get_args(hint)
        kind = typing.get_origin(hint) or hint
        if inspect.isclass(kind) and kind.__module__.startswith("aioflow") and kind not in found:
            found.add(kind)
            # A connection's own methods give hooks, which are in `aioflow.hooks`.
            hints += () if kind is aioflow.Connection else given_by(kind)
    assert {aioflow.RunBrief, aioflow.Notice, aioflow.PlannedRun} <= found
    assert [kind for kind in found if getattr(aioflow, kind.__name__, None) is not kind] == []
    assert {kind.__name__ for kind in found} <= set(aioflow.__all__)


def test_all_errors_that_the_engines_methods_raise_are_exported():
    package = Path(aioflow.__file__).parent
    folders = ("engine/api", "engine/events", "engine/node", "engine/runs", "engine/waits/human_input", "store")
    files = [file for file in package.rglob("*.py") if str(file.relative_to(package)).startswith(folders)]
    calls = (node.func for file in files for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.Call)
    raised = {call.id for call in calls if isinstance(call, ast.Name) and call.id in vars(exceptions)}
    assert "RunConflict" in raised
    assert raised - set(aioflow.__all__) == set()


def test_records_and_enumerations_are_listed_whole():
    for name in aioflow.__all__:
        kind = getattr(aioflow, name)
        fields = [field.name for field in getattr(kind, "__dataclass_fields__", {}).values() if field.init]
        parts = kind if isinstance(kind, enum.EnumType) else getattr(kind, "_fields", fields)
        assert {part for part in parts if part[0] != "_"} <= words(entry(name)), name


def test_every_argument_and_variable_is_listed():
    source = "".join(file.read_text() for file in Path(aioflow.__file__).parent.rglob("*.py"))
    # The shell's completion script sets this one.
    variables = set(re.findall(r"\bAIOFLOW_[A-Z_]*[A-Z]\b", source)) - {"AIOFLOW_COMPLETE"}
    assert ARGUMENTS - set(re.findall(r"`(\w+)[`=]", entry("Engine"))) == set()
    described = re.findall(r"AIOFLOW_[A-Z_]*[A-Z]", "".join(reference.pages().values()))
    assert variables - set(described) == set()


@pytest.mark.parametrize("name", sorted(ARGUMENTS - NOT_PLAIN))
def test_a_plain_setting_has_one_name(name, monkeypatch):
    flag, variable, value = f"--{name.replace('_', '-')}", f"AIOFLOW_{name.upper()}", SAMPLES.get(name, "3")
    assert {flag, variable} <= words(entry("aioflow serve") + entry("Engine"))
    for command in ("serve", "run"):
        flags = {option.name: option.opts for option in main.get_command(None, command).params}
        assert flags.get(name) == (None if command == "run" and name in SERVE_ONLY else [flag])
    default, given = config_of(Engine()), config_of(Engine(**{name: value}))
    monkeypatch.setenv(variable, value)
    assert config_of(Engine()) == given != default
