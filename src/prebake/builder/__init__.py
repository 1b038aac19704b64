"""Plan what is missing, encode it, and commit a snapshot."""
