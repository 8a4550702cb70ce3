"""The tasks in which each record is one example: classification, and text to text."""
