"""The stages of the ladder. Each compares one form of the model with the form before it."""
