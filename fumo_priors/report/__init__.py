"""Ways to look at a store: a summary, a picture sheet and an HTML report."""
