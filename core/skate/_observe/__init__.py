"""Looks at a running cluster from outside: its state, its logs, and why things wait."""
