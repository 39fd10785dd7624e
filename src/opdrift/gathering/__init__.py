"""Gathering: a bundle that also holds the files of NXP's test layout, for any backend."""
