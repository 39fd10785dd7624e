"""The accuracy benchmark. docs/measurements.md has its method and figures."""
