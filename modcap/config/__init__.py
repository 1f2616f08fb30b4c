"""From a config file and its options to a stage: one config that trains one model."""
