"""The frozen settings of each task's data, and what follows from them."""
