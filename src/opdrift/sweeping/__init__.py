"""`opdrift sweep`: many checks, on local processes or a Dask cluster. Nothing here imports torch."""
