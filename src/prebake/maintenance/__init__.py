"""Looking into a cache, changing it, and keeping it whole."""
