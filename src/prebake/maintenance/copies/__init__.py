"""The steps of `prebake.copy`, which `maintenance/copying.py` calls in turn."""
