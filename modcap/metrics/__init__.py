"""Scores captions, on the names and scale of pycocoevalcap."""
