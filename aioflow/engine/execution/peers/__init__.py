"""Attempts in the other processes of a deployment. The leader decides, and the store carries the work.

The leader's side is `placement`, `assignments`, `adoption` and `members`. The other side is `hosting`, `lease` and
`stored_run`, which `engine/node/worker.py` puts together. Both use `protocol`, `profile` and `code`.
"""
