"""The executor: the second of the two variable parts of the pipeline."""
