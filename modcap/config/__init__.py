"""This package turns a config file and its options into a stage: one config that trains one model."""
