"""The runners that come with opdrift, for devices that have a shell. Nothing here imports torch."""
