"""Users' data files, as far as they can be read without torch."""
