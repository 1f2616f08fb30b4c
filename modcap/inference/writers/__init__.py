"""The forms that captions are written in."""
