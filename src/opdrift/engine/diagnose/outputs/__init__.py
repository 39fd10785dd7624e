"""Explaining the outputs of a device that shows nothing else."""
