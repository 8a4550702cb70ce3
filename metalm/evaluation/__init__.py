"""Score a causal language model on documents and on downstream tasks."""
