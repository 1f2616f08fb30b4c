"""The backends, which give pictures their captions."""
