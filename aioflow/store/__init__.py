"""Schema, migrations and queries: one body with thin dialects."""
