import os
import sys

import pytest
from support.dag_files import HEAD, write, write_dag

from aioflow.engine.execution.workers.reader import standalone_reader
from aioflow.exceptions import InvalidRequest
from aioflow.loading.loader import Folder, load_path
from aioflow.model.host import ambient


@pytest.fixture
def dags(tmp_path):
    (tmp_path / "dags").mkdir()
    return tmp_path / "dags"


@pytest.fixture
def reader():
    with standalone_reader() as reader:
        yield reader


def load(path, **options):
    return load_path(path, **options)


def ids(loaded):
    assert loaded.errors == []
    return sorted(dag.dag_id for dag in loaded.dags)


def places(problems):
    return [(os.path.basename(problem.file), problem.line) for problem in problems]


def test_subfolders_and_names_that_cannot_be_imported(dags):
    for number, name in enumerate(["01_x.py", "a-b.py", "v1.2.py", "a/same.py", "b/same.py", "é è/naïve.py", "UP.PY"]):
        write_dag(dags / name, f"d{number}")
    assert ids(load(dags)) == [f"d{number}" for number in range(7)]


def test_a_bom_and_crlf_load_like_a_clean_file(dags, reader):
    text = HEAD + 'with DAG("café", description="é", schedule=None):\n    task(print, task_id="t")()\n'
    (dags / "x.py").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    [dag] = load(dags, reader=reader).dags
    assert (dag.dag_id, dag.description, list(dag.task_dict)) == ("café", "é", ["t"])


def test_dags_bound_to_no_name(dags):
    write(
        dags / "x.py",
        """
        from airflow.decorators import dag
        from airflow import DAG
        with DAG("a"): pass
        with DAG("hidden", auto_register=False): pass
        @dag
        def b(): pass
        b()
        globals()["c"] = DAG("c")
        """,
    )
    assert ids(load(dags)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ("\ufeffold_.*  # a comment\r\n\r\n", ["a", "b", "keep"]),
        ("sub/\n", ["keep", "old"]),
        ("*_x.py\n**/deep/*\n", ["a", "keep"]),
        ("*.py\n!keep.py\n", ["keep"]),
    ],
)
def test_airflowignore_in_either_syntax(dags, rules, left):
    for name, dag_id in {"keep.py": "keep", "old_x.py": "old", "sub/a.py": "a", "sub/deep/b.py": "b"}.items():
        write_dag(dags / name, dag_id)
    (dags / ".airflowignore").write_bytes(rules.encode())
    assert ids(load(dags)) == left


def test_other_scripts_hidden_folders_and_link_loops_are_left_alone(dags):
    write_dag(dags / "good.py")
    write(dags / "script.py", "raise SystemExit('run')")
    write_dag(dags / ".ipynb_checkpoints" / "good.py")
    write_dag(dags / "env" / "example.py")
    write(dags / "env" / "pyvenv.cfg", "")
    (dags / "loop").symlink_to(dags)
    assert ids(load(dags)) == ["good"]


def test_siblings_from_the_folder_its_parent_plugins_and_an_added_path(dags, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    uses_airflow = "from airflow import DAG\nNAME = {!r}\n".format
    write(dags / "common" / "__init__.py", "from .inner import NAME")
    write(dags / "common" / "inner.py", uses_airflow("a"))
    write(dags.parent / "include" / "things.py", uses_airflow("b"))
    write(dags.parent / "plugins" / "my_hooks.py", uses_airflow("c"))
    write(dags / "lib" / "far.py", uses_airflow("d"))
    write(dags / "by_name.py", uses_airflow("e"))
    write(dags.parent / "elsewhere" / "added.py", uses_airflow("f"))
    write(
        dags / "sub" / "x.py",
        f"""
        import importlib, sys
        sys.path.append({str(dags.parent / "elsewhere")!r})
        from airflow import DAG
        import common, include.things, added
        from my_hooks import NAME
        from dags.lib import far
        last = importlib.import_module("by_name")
        DAG(common.NAME + include.things.NAME + NAME + far.NAME + last.NAME + added.NAME)
        """,
    )
    assert ids(load(dags)) == ["abcdef"]
    assert not {"common", "include", "my_hooks", "dags", "by_name", "added", "airflow"} & sys.modules.keys()


def test_two_folders_keep_their_own_siblings_also_inside_functions(tmp_path):
    for name in "ab":
        write(tmp_path / name / "dags" / "util.py", f"NAME = {name!r}")
        body = """
            @task
            def read():
                import util
                from airflow.exceptions import AirflowException
                return util.NAME
            read()
        """
        write_dag(tmp_path / name / "dags" / "x.py", body=body)
    first, second = (load(tmp_path / name / "dags").dags[0].task_dict["read"] for name in "ab")
    assert (first.python_callable(), second.python_callable()) == ("a", "b")


def test_a_module_that_the_host_can_import_exists_once(dags, monkeypatch):
    write(dags.parent / "the_hosts_app" / "__init__.py", "seen = []")
    monkeypatch.syspath_prepend(dags.parent)
    write_dag(dags / "x.py", top="import the_hosts_app\nthe_hosts_app.seen.append(1)")
    assert ids(load(dags)) == ["x"]
    assert __import__("the_hosts_app").seen == [1]


def test_a_file_named_like_a_library_does_not_hide_it(dags):
    for name in ("json", "click"):
        write_dag(dags / f"{name}.py", top="import json, click\nassert json.dumps and click.command")
    assert ids(load(dags)) == ["click", "json"]


@pytest.mark.parametrize("isolated", [False, True])
def test_nor_does_it_hide_a_library_that_is_installed_as_a_link(dags, tmp_path, monkeypatch, reader, isolated):
    name = f"linked_library_{isolated}"
    stored = write(tmp_path / "store" / name / "__init__.py", "is_library = True").parent
    (site := tmp_path / "env" / "site-packages").mkdir(parents=True)
    (site / name).symlink_to(stored)
    monkeypatch.syspath_prepend(site)
    write_dag(dags / f"{name}.py", top=f"import {name}\nassert {name}.is_library")
    assert ids(load(dags, reader=reader if isolated else None)) == [name]


def test_a_sibling_that_looks_like_a_dag_file_is_still_one_module(dags):
    write(dags / "lib" / "alerts.py", "from airflow import DAG\nseen = []")
    for name in "az":
        write_dag(dags / f"{name}.py", top="import lib.alerts", body="dag.seen = lib.alerts.seen")
    first, second = load(dags).dags
    assert first.seen is second.seen


def test_a_dag_that_another_file_imports_counts_once(dags):
    write_dag(dags / "b.py")
    write_dag(dags / "a.py", top="from b import dag as other")
    assert {dag.dag_id: os.path.basename(dag.fileloc) for dag in load(dags).dags} == {"a": "a.py", "b": "b.py"}
    assert ids(load(dags)) == ["a", "b"]


def test_every_broken_file_is_reported_and_the_rest_load(dags, reader):
    write_dag(dags / "good.py")
    write_dag(dags / "a_syntax.py", top="x = (")
    write_dag(dags / "b_raises.py", top="x = 1\n1 / 0")
    write_dag(dags / "c_exits.py", top="import sys; sys.exit(3)")
    write_dag(dags / "d_hard_exit.py", top="import os; os._exit(0)")
    write_dag(dags / "e_crashes.py", top="import os, signal; os.kill(os.getpid(), signal.SIGSEGV)")
    write(dags / "helper.py", "\nx = 1\nraise KeyError('k')")
    write_dag(dags / "f_sibling.py", top="import helper")
    write_dag(dags / "g_cycle.py", body="a, b = task(print, task_id='a')(), task(print, task_id='b')()\na >> b >> a")
    loaded = load_path(dags, reader=reader)
    assert [dag.dag_id for dag in loaded.dags] == ["good"]
    assert [line for _, line in places(loaded.errors)] == [3, 4, 3, 3, 3, 3, 4]
    wanted = ["SyntaxError", "ZeroDivisionError", "exits", "status 0", "SIGSEGV", "helper.py:2", "cycle"]
    assert [word for word, problem in zip(wanted, loaded.errors, strict=True) if word not in problem.message] == []


def test_processes_that_cannot_start_are_an_error_with_the_cause(dags, reader, monkeypatch):
    monkeypatch.setattr("aioflow.engine.execution.launch._PROGRAM", "import a_missing_part")
    write_dag(dags / "a.py", top="import click")
    [problem] = load(dags, reader=reader).errors
    assert "No process could load the file" in problem.message
    assert "a_missing_part" in problem.message


def test_a_hanging_file_is_stopped_and_placed(dags, reader):
    write(dags / "slow.py", "import time\nwhile True: time.sleep(1)")
    write_dag(dags / "hängt.py", "h", top="import slow")
    folder = Folder(dags, reader=reader, timeout=1.5)
    [problem] = folder.refresh().errors
    assert places([problem]) == [("hängt.py", 3)]
    assert "1.5 seconds" in problem.message
    assert "slow.py:2" in problem.message
    assert not folder.refresh()
    write(dags / "slow.py", "")
    assert ids(folder.refresh()) == ["h"]


def test_a_duplicate_id_names_both_files_and_the_running_one_stays(dags):
    write_dag(dags / "z.py", "same")
    folder = Folder(dags)
    [running] = folder.refresh().dags
    write_dag(dags / "a.py", "same")
    changes = folder.refresh()
    assert changes.dags == [running]
    assert places(changes.errors) == [("a.py", 4)]
    assert "a.py" in changes.errors[0].message
    assert "z.py" in changes.errors[0].message


def test_refresh_loads_only_what_changed(dags):
    write(dags / "deep.py", "TEXT = 'one'")
    write(dags / "shared.py", "from deep import TEXT")
    for name in "ab":
        write_dag(dags / f"{name}.py", top="from shared import TEXT", body="dag.description = TEXT")
    write_dag(dags / "c.py")
    folder = Folder(dags)
    assert len(folder.refresh().updated) == 3
    assert not folder.refresh()

    write(dags / "deep.py", "TEXT = 'two'")
    assert [(dag.dag_id, dag.description) for dag in folder.refresh().updated] == [("a", "two"), ("b", "two")]

    (dags / "c.py").unlink()
    write_dag(dags / "d.py", top="import later")
    changes = folder.refresh()
    assert (changes.removed, changes.updated, places(changes.errors)) == (["c"], [], [("d.py", 3)])
    assert "No module named 'later'" in changes.errors[0].message

    write(dags / "later.py", "")
    assert ids(folder.refresh()) == ["a", "b", "d"]


def test_a_file_is_loaded_again_when_a_variable_that_it_read_changes(dags):
    class Store(dict):
        variable = connection = dict.get

    write(dags / "settings.py", "from airflow.models import Variable\nNAME = Variable.get('name')")
    write(dags / "x.py", "from airflow import DAG\nimport settings\nDAG(settings.NAME)")
    write(dags / "y.py", "from airflow import DAG\nimport settings\nDAG(settings.NAME + '2')")
    store, folder = Store(), Folder(dags)
    token = ambient.set(store)
    try:
        assert places(folder.refresh().errors) == [("x.py", 2), ("y.py", 2)]
        for store["name"] in ("first", "second"):
            assert ids(folder.refresh()) == [store["name"], store["name"] + "2"]
        assert not folder.refresh()
    finally:
        ambient.reset(token)


def test_a_file_cannot_move_the_host(dags):
    before = os.getcwd()
    write_dag(dags / "x.py", top="import os; os.chdir('/')")
    assert (ids(load(dags)), os.getcwd()) == (["x"], before)


def test_bad_arguments_are_refused(dags):
    with pytest.raises(InvalidRequest, match="no file or folder"):
        load(dags / "absent")
    with pytest.raises(InvalidRequest, match="airflow_version"):
        load(dags, airflow_version=7)


@pytest.mark.parametrize("written", ["", "from aioflow import DAG, task\nwith DAG('d') as dag:\n    task(dict)()\n"])
def test_a_file_that_is_being_saved_is_loaded_only_once_it_holds_still(dags, monkeypatch, written):
    whole = "from aioflow import DAG, task\nwith DAG('d') as dag:\n    task(dict)()\n    task(list)()\n"
    file, folder = write(dags / "d.py", whole), Folder(dags)
    folder.refresh()
    write(file, written)
    saves = [whole, whole + "    task(set)()\n"]
    monkeypatch.setattr("time.sleep", lambda _: saves and write(file, saves.pop(0)))
    changes = folder.refresh(patient=True)
    assert (changes.removed, [list(dag.task_dict) for dag in changes.updated]) == ([], [["dict", "list", "set"]])
