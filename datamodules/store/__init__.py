"""Tokenise and cut each shard once, into memory-mapped arrays that ranks and workers share. Nothing imports torch."""
