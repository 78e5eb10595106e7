"""Task files to rows of token ids. Each task has a file of its own, and a line in `registry`."""
