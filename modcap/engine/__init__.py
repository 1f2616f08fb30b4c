"""The glue to MMEngine: configs, prerequisites, feature extraction, tasks and runs."""
