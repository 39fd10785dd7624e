"""The types of what a backend's methods are given, for annotations. No backend needs them to run. It imports torch."""

from opdrift.core.recipe import Recipe
from opdrift.engine.graph.ir import Graph, Sample
from opdrift.engine.protocol import Choice, Place, Runner
from opdrift.engine.record.data import OnCompiled, Partition, Recording, Site

__all__ = ["Choice", "Graph", "OnCompiled", "Partition", "Place", "Recipe", "Recording", "Runner", "Sample", "Site"]
