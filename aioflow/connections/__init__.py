"""Connections, variables, secrets and pooled clients."""
