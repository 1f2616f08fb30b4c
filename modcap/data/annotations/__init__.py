"""Reading annotation files of every kind."""
