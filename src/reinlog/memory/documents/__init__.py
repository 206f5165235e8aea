"""Files as passages that can be searched and cited."""
