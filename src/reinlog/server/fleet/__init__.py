"""Servers and workers on many machines. Temporal hands out the work, and knows sessions only by their ids."""
