"""The data path: files, documents, a token store, chunks, fixed-shape batches. See docs/architecture.md."""
