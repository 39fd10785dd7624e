"""Node data for Model Explorer, which colours the bundle's exported program by local error."""

import json

from opdrift.bundle.status import Level, OperatorStatus, statuses
from opdrift.core import words
from opdrift.core.report import Report

FILE = "model-explorer.json"

# Model Explorer's adapter for .pt2 files gives its one graph this id, and each node its name in the program.
_GRAPH = "graph"
_COLOURS = {
    Level.EXACT: "#eef5fc",
    Level.SMALL: "#d3e6f9",
    Level.WITHIN: "#a9cdf2",
    Level.UNSEEN: "#bdbdbd",
    Level.BEYOND: "#f6c760",
    Level.BLAMED: "#c62828",
}


def encode(report: Report) -> str:
    rows = statuses(report)
    results = {
        status.operator.id: {
            "value": _value(status),
            "bgColor": _COLOURS[status.level],
            "textColor": "#ffffff" if status.level is Level.BLAMED else "#000000",
        }
        for status in rows
        # The bundle has the program of the first method.
        if status.operator.method == rows[0].operator.method
    }
    # Model Explorer would show the sum of these texts as 0.
    data = {"name": "opdrift: local error", "results": results, "hideInAggregatedStatsTable": True}
    return json.dumps({_GRAPH: data}, indent=1) + "\n"


def _value(status: OperatorStatus) -> str:
    """Text, since one graph has errors in several units, and operators with none."""
    error = words.error(status.operator.local)
    if not error or status.level in (Level.EXACT, Level.UNSEEN):
        return status.label
    return f"{status.label}: {error}"
