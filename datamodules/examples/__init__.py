"""One table of examples for every task: how documents are cut into it, and how its rows become tokens."""
