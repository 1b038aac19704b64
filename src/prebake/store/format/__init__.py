"""The files of a cache, as docs/format.md describes them."""
