"""The built-in backends, a folder for each vendor. They import only `opdrift.backend`, as any other would."""
