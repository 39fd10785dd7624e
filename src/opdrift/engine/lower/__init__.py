"""The lowerer: the first of the two variable parts of the pipeline."""
