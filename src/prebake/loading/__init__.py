"""Reading caches. Needs neither the sources nor the models."""
