"""The async shell around the rules: commits, timers, runners, events and leadership."""
