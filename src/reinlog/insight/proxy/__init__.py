"""A recording proxy on loopback, for agents that are not built on reinlog."""
