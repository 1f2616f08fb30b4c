"""Reads annotation files of every kind."""
