"""A cache of lowerings, so that new samples or tolerances skip quantizing and lowering."""
