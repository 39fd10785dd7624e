"""The cause of a wrong tensor: hypotheses, and the test that each must pass."""
