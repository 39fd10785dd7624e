"""Node data for Model Explorer, which colours the bundle's exported program by local error."""

import json

from opdrift.render import words
from opdrift.render.standing import Level, Standing, standings
from opdrift.report import Report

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
    rows = standings(report)
    results = {
        standing.operator.id: {
            "value": _value(standing),
            "bgColor": _COLOURS[standing.level],
            "textColor": "#ffffff" if standing.level is Level.BLAMED else "#000000",
        }
        for standing in rows
        # The bundle has the program of the first method.
        if standing.operator.method == rows[0].operator.method
    }
    # Model Explorer would show the sum of these texts as 0.
    data = {"name": "opdrift: local error", "results": results, "hideInAggregatedStatsTable": True}
    return json.dumps({_GRAPH: data}, indent=1) + "\n"


def _value(standing: Standing) -> str:
    """Text, since one graph has errors in several units, and operators with none."""
    error = words.error(standing.operator.local)
    if not error or standing.level in (Level.EXACT, Level.UNSEEN):
        return standing.label
    return f"{standing.label}: {error}"
