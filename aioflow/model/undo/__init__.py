"""The `undo` argument of a task: checking it, finding it again, and running it."""
