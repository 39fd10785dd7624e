"""The search for a way of quantizing that meets the goal at the least cost. It lowers nothing."""
