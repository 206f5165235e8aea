"""Finding items by their words and their meaning."""
