"""What the encoders that run models share.

`finding` turns a name into files, `loading` makes a `Model` of them, and `identity` digests it for a fingerprint.
`precision` chooses how it runs, and `weights` casts it for that run.
"""
