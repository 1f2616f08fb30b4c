"""A task says what a stage trains, and how. A config chooses one by its ``task`` key."""
