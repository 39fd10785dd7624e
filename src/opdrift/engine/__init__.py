"""All that needs torch. It runs in the worker, except for `capture`, which runs in the user's process."""
