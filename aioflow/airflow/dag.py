"""`airflow.DAG`: our DAG, in the dialect of the file that declares it."""

import functools
import sys
from types import CodeType, FrameType
from typing import Any

from aioflow.airflow.dag_file import stated_version
from aioflow.model import dag as native
from aioflow.model.dialect import AIRFLOW_2, AIRFLOW_3
from aioflow.operators.assets import AssetDecorator

_AIRFLOW_3_MODULES = ("airflow.sdk", "airflow.providers.standard")
_VERDICT = "__aioflow_airflow_3__"


class DAG(native.DAG):
    _version: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        version = stated_version.get() or self._version or _version_of_file(sys._getframe(1))
        self.dialect = AIRFLOW_3 if version == 3 else AIRFLOW_2
        super().__init__(*args, **kwargs)


class SdkDAG(DAG):
    """`airflow.sdk.DAG` tells the version even where a sibling imported it."""

    _version = 3


dag = functools.partial(native.dag, dag_class=DAG)
sdk_dag = functools.partial(native.dag, dag_class=SdkDAG)
sdk_asset = AssetDecorator(SdkDAG)


def _version_of_file(frame: FrameType) -> int:
    """Judged by the imports of the module that is running, wherever in it they stand."""
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    # Kept in the module, since one file can declare thousands of DAGs.
    if _VERDICT not in frame.f_globals:
        frame.f_globals[_VERDICT] = _imports_airflow_3(frame.f_code)
    return 3 if frame.f_globals[_VERDICT] else 2


def _imports_airflow_3(code: CodeType) -> bool:
    return any(name.startswith(_AIRFLOW_3_MODULES) for name in code.co_names) or any(
        _imports_airflow_3(inner) for inner in code.co_consts if isinstance(inner, CodeType)
    )
