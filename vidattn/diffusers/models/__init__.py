"""Which models there are, and where their video lies."""
