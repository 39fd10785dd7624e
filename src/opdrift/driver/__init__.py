"""Each command's work outside the worker: staging folders, calling the worker, and surviving its death."""
