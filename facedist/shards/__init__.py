"""The shard format: WebDataset tars, an offset index and a manifest."""
