"""Parse a run's YAML and flags, for the command line and for studies."""
