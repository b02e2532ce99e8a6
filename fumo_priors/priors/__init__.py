"""The maths of the two priors."""
