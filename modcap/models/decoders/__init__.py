"""Decoders predict the next word."""
