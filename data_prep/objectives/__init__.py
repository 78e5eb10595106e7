"""The pretraining objectives, one to a file."""
