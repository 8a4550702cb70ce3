"""A split that is prepared: its table of examples, what was found in its sources, and the checks on them."""
