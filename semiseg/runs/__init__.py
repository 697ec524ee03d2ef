"""What a run keeps in its folder, and the report about it."""
