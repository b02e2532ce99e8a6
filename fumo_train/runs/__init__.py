"""A run's folder, as training writes it and everything else reads it."""
