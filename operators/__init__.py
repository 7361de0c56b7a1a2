"""Operators."""

from aioflow.operators.bash import BashOperator
from aioflow.operators.empty import EmptyOperator
from aioflow.operators.python import BranchPythonOperator, PythonOperator, ShortCircuitOperator
