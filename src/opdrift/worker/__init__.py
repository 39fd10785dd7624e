"""The process in which torch, vendor code and diagnosis run."""
