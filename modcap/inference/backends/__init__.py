"""What gives pictures their captions."""
