"""The accuracy benchmark. docs/accuracy.md has its method and figures."""
