"""Which examples go into which row of which step."""
