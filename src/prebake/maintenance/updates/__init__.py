"""The steps of `update`: what the last build was, where its source is, and which of its models are here."""
