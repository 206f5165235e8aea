"""Talking to models: the two wire formats, their transport, and the local model."""
