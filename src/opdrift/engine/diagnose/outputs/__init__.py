"""Judging a device that shows only its outputs."""
