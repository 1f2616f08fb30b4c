"""Writes a model as a folder that runs without modcap."""
