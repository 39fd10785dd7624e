"""Graphs as plain data, and ways to run them."""
