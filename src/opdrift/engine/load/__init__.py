"""Loading a job's subject: the model and its samples."""
