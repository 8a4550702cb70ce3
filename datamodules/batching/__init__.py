"""From the table of examples to batches: pack, order, assemble, collate and load."""
