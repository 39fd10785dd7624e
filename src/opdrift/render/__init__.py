"""Reports as people read them. They are made from a bundle alone, without torch."""
