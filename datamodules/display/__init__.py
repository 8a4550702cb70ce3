"""How settings, splits and batches look in a terminal and in a notebook."""
