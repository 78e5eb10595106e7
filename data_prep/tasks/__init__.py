"""Task files to rows: reading, labels, and fitting the texts into sequences."""
