"""Durable calls under the leader: starting them, answering them in order, and replaying their callers."""
