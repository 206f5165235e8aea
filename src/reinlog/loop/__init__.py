"""The loop, and the readers of the journal that it decides by. Start with `run.py`."""
