"""Files: images, atomic writes, archives and the cache."""
