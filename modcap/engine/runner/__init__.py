"""All that adapts MMEngine: its Runner, hooks, optimiser and their config keys."""
