"""Files on any storage, by URL."""
