"""This package adapts MMEngine: its Runner, its hooks, its optimiser wrapper and their config keys."""
