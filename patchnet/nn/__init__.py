"""The networks and layers, which know nothing of Lightning."""
