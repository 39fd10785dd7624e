"""What users bring: models and samples."""
