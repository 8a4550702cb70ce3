"""What surrounds a run: its identity, its folder, its logs and where it resumes."""
