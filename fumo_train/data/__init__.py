"""Making training pairs, and drawing examples from stores."""
