"""Airflow's import paths, and the loader of DAG files."""

from aioflow.airflow.imports import install

__all__ = ["install"]
