"""Commands for whoever looks after a deployment: its store, its processes and its people."""
