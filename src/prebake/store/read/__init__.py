"""Reading entries out of shards."""
