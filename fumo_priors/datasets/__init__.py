"""From what the user names to samples with content hashes, and their splits."""
