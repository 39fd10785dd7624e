"""Plain types that cross processes, errors, and the worker process."""
