"""Looking into a cache."""
