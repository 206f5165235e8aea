"""Prices, bounds on a request's size, and the ledger that holds the cap."""
