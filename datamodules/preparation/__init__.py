"""Build the stores of a source shard by shard, on any executor, and look after the cache."""
