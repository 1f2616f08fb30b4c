"""Scores, on the names and scale of pycocoevalcap."""
