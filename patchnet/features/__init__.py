"""From images to features and codes on a device: streaming, memory and the cache."""
