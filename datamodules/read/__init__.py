"""Files, Hub data sets and in-memory data, read as shards of records."""
