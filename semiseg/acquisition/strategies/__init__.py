"""The selection strategies, one paper a file."""
