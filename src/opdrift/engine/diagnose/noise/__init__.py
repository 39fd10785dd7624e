"""Quantization noise on the simulated graph: where it comes from, and what removing it would cost."""
