"""Durable calls, as the code of a task makes them: steps, `sleep`, `receive` and `run_dag`."""
