"""Qualcomm's QNN HTP backend."""

TARGETS = ()
