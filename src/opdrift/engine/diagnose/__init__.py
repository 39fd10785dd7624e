"""From a recording and samples to findings. Nothing here knows any one backend."""
