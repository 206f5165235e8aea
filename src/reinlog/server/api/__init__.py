"""The edge: everything that knows the shapes of Anthropic's Managed Agents API."""
