import subprocess
import sys

import pytest
from support.dag_files import write, write_dag

from aioflow.airflow.imports import module_at
from aioflow.airflow.table import ROWS
from aioflow.loading.loader import load_path


def load(tmp_path, text, **options):
    return load_path(write(tmp_path / "x.py", text), **options)


def python(script, cwd):
    done = subprocess.run([sys.executable, *script], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_row_of_the_table_resolves():
    broken = []
    for paths, target in ROWS:
        for name in target.partition(":")[2].split():
            try:
                getattr(module_at(paths.split()[0]), name.partition("=")[0])
            except (ImportError, AttributeError) as error:
                broken.append(f"{name}: {error}")
    assert broken == []


def test_every_form_of_import(tmp_path):
    loaded = load(
        tmp_path,
        """
        import airflow
        import airflow.operators.bash
        import airflow.operators.bash_operator as old
        import airflow.decorators.task_group
        from airflow import models
        from airflow.operators import bash
        from airflow.operators.bash import *
        from airflow.decorators import task_group
        from aioflow.operators import BashOperator as Ours
        assert Ours is BashOperator is bash.BashOperator is old.BashOperator is airflow.operators.bash.BashOperator
        assert callable(task_group) and models.DAG is airflow.DAG
        airflow.DAG("x", start_date=airflow.utils.dates.days_ago(2))
        """,
    )
    assert (len(loaded.dags), loaded.errors, loaded.warnings) == (1, [], [])


@pytest.mark.parametrize(
    ("imports", "setting", "dialect"),
    [
        ("from airflow import DAG", None, "airflow2"),
        ("from airflow import DAG", 3, "airflow3"),
        ("from airflow.sdk import DAG", None, "airflow3"),
        ("from airflow.sdk import DAG", "2.11", "airflow2"),
        ("from airflow import DAG\ndef f():\n from airflow.sdk import Variable", None, "airflow3"),
        ("from airflow import DAG\nimport airflow.providers.standard.operators.bash", None, "airflow3"),
        ("from airflow import DAG  # not airflow.sdk", None, "airflow2"),
        ("from aioflow import DAG\nfrom airflow.sdk import task", 3, "aioflow"),
    ],
)
def test_the_dialect_is_chosen_per_file(tmp_path, imports, setting, dialect):
    [dag] = load(tmp_path, f"{imports}\nDAG('x')", airflow_version=setting).dags
    assert dag.dialect.name == dialect


def test_a_missing_name_can_be_imported_subclassed_and_caught(tmp_path):
    loaded = load(
        tmp_path,
        """
        from typing import Optional
        from airflow import DAG
        from airflow.providers.nowhere.hooks import FarHook, FarError
        class Mine(FarHook):
            def get(self, a: FarHook | None, b: Optional[FarHook], c: list[FarHook.Part]): ...
        try:
            {}["k"]
        except (FarError, KeyError):
            DAG("x")
        """,
    )
    assert (len(loaded.dags), loaded.errors) == (1, [])
    assert [(warning.line, "nowhere.hooks.Far" in warning.message) for warning in loaded.warnings] == [(3, True)] * 2


@pytest.mark.parametrize(
    "use", ["Far()", "if Far.ON: pass", "Far.get('a')", "type(Far)('S', (Far,), {})()", "f'{Far.X}'", "'a' == Far.X"]
)
def test_using_a_missing_name_is_an_error_with_file_and_line(tmp_path, use):
    [error] = load(tmp_path, f"from airflow.nowhere import Far\n\n{use}").errors
    assert error.line == 3
    assert "airflow.nowhere.Far" in error.message
    assert "x.py:3" in error.message


def test_a_fallback_for_a_missing_name_is_taken(tmp_path):
    loaded = load(
        tmp_path,
        """
        try:
            from airflow.models.newer import DAG
        except ImportError:
            from airflow import DAG
        DAG("x")
        """,
    )
    assert (len(loaded.dags), loaded.errors, loaded.warnings) == (1, [], [])


def test_a_package_named_airflow_in_the_host_is_undisturbed(tmp_path):
    write(tmp_path / "airflow" / "__init__.py", "DAG = 'theirs'")
    write(tmp_path / "airflow" / "models.py", "DAG = 'theirs too'")
    write_dag(tmp_path / "dags" / "x.py", top="from airflow.models import DAG")
    script = """
        import airflow, pytest
        from aioflow.airflow import install
        from aioflow.loading.loader import load_path
        assert load_path("dags/x.py").dags[0].dialect.name == "airflow2"
        import airflow.models
        assert (airflow.DAG, airflow.models.DAG) == ("theirs", "theirs too")
        with pytest.raises(RuntimeError, match="already imported"):
            install()
    """
    python([write(tmp_path / "host.py", script)], tmp_path)


def test_a_users_own_tests_run_after_install(tmp_path):
    write(tmp_path / "dags" / "lib" / "names.py", "from airflow.models import Variable\nNAME = Variable.get('n')")
    write_dag(tmp_path / "dags" / "x.py", top="from lib import names", body="task(print, task_id=names.NAME)()")
    write_dag(tmp_path / "dags" / "bad.py", top="1 / 0")
    write(tmp_path / "conftest.py", "import aioflow.airflow\naioflow.airflow.install()")
    tests = """
        from unittest import mock
        from airflow.models import DAG, DagBag
        from airflow.utils.dag_cycle_tester import check_cycle

        def test_bag():
            with mock.patch("airflow.models.Variable.get", return_value="mocked"):
                bag = DagBag("dags", include_examples=False)
            assert isinstance(bag.get_dag("x"), DAG) and bag.size() == 1
            assert bag.dags["x"].task_ids == ["mocked"]
            check_cycle(bag.dags["x"])
            assert ["ZeroDivisionError" in text for text in bag.import_errors.values()] == [True]
            import lib.names
            assert lib.names.NAME == "mocked"
    """
    options = ["-q", "--disable-plugin-autoload", "-p", "aioflow.pytest_plugin"]
    python(["-m", "pytest", *options, write(tmp_path / "test_dags.py", tests)], tmp_path)


def test_dates_and_options(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MINE__SIZE", "7")
    loaded = load(
        tmp_path,
        """
        import os, pytest
        from airflow import settings
        from airflow.configuration import conf
        from airflow.utils import timezone
        from airflow.utils.dates import days_ago
        assert (timezone.utcnow() - days_ago(2)).days == 2
        noon = timezone.datetime(2024, 1, 1, 12)
        assert timezone.make_aware(timezone.make_naive(noon)) == noon == timezone.parse("2024-01-01T13:00+01:00")
        assert settings.DAGS_FOLDER == os.path.dirname(__file__)
        assert (conf.getint("mine", "size"), conf.get("mine", "other", fallback="f")) == (7, "f")
        with pytest.raises(Exception, match="AIRFLOW__MINE__OTHER"):
            conf.get("mine", "other")
        """,
    )
    assert loaded.errors == []
