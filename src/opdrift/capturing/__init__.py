"""Recording the lowerings of a user's own code, and diagnosing them afterwards."""
