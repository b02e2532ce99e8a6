"""The commands that make manifests, stores and exports."""
