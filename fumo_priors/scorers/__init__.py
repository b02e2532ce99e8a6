"""From a photo to its evidence. Only loading a scorer imports a model library."""
