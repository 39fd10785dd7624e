"""What differs between two checks of one model. It reads reports alone, and imports no torch."""
