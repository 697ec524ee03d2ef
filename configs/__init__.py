"""Bundled configs, found by name."""
