"""Recording in the user's own process, and handing the result to a worker as files."""
