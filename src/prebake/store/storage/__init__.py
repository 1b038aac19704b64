"""Where a cache's files lie: a folder, an object store or a web server."""
