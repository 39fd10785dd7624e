"""The search for better weights of a language model, and for the format of each."""
