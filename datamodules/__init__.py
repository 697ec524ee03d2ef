"""Finding, reading, checking, augmenting and batching data."""
