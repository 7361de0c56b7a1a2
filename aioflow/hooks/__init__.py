"""Clients for outside systems, with Airflow's hook methods."""
