"""The table from Airflow's import paths to aioflow's objects."""
