"""Pipelines: graphs on several IPUs that work on different micro-batches at once."""
