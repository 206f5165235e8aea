"""The web console. Pages are rendered here; its one script only keeps a session's page up to date."""
