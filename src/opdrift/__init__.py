"""A numerical debugger for ExecuTorch. Only the names exported here are public."""

from opdrift.api import check
from opdrift.bundle import load
from opdrift.errors import BadInput
from opdrift.report import Finding, Report

__all__ = ["BadInput", "Finding", "Report", "check", "load"]
