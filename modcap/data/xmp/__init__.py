"""Reads and writes the descriptions and keywords that photo libraries keep in XMP."""
