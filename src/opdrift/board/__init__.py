"""`opdrift compare`: outputs that were made elsewhere, against PyTorch and a simulator."""
