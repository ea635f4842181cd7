"""Worker processes, and the dispatch and retry of their jobs."""
