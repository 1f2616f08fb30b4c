"""The encoder and its blocks."""
