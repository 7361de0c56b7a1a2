"""What users declare: DAGs, operators, mapping, schedules and templates."""
