"""A recurrent model that sees a picture only through foveated glimpses. docs/saccade.md describes it."""
