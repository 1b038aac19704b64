"""Shards, checksums, snapshots and locks. Knows nothing of images or models."""
