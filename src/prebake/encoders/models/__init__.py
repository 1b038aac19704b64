"""Finding, loading and identifying models."""
