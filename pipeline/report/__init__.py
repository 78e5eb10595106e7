"""Shows a run to its user: the HTML report, examples and corpus statistics."""
