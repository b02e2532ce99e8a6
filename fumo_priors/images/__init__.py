"""The one decoder, and what a result keeps of its photo."""
