"""What a user touches: the command line, recipes, and the stages of a run."""
