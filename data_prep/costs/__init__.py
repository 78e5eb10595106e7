"""What a preparation will cost, before it is run."""
