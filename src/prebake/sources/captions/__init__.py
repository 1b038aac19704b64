"""The files in which people keep captions."""
