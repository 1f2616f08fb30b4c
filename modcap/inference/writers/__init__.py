"""The writers, one for each format that captions are written in."""
