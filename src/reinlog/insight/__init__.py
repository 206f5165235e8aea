"""Readers of journals and of other agents' logs: analysis, cost reports, replay and the recording proxy."""
