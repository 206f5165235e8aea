"""`reinlog serve`: agents behind the shape of Anthropic's Managed Agents API, with schedules and a console."""
