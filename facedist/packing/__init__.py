"""Turning a data set into shards: one reader per source format."""
