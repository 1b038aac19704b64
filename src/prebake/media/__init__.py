"""Decoding of pictures, masks and caption text; buckets and crops."""
