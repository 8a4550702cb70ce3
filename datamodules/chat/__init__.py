"""Conversations as text and tokens: their records, their chat template, and the metadata that opens them."""
