"""Verdicts on generated export scripts, against the answer of plain ExecuTorch."""
