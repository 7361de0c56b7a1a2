"""Airflow's model as an asyncio library."""
