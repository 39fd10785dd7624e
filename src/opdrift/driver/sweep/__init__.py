"""`opdrift sweep`: many checks, on local processes or a Dask cluster."""
