"""Kernels on graphs."""

from mercer.kernels.graphs.counting import ShortestPath, WeisfeilerLehman
from mercer.kernels.graphs.graph import Graph
from mercer.kernels.graphs.propagation import Propagation
from mercer.kernels.graphs.walks import RandomWalk

__all__ = ["Graph", "Propagation", "RandomWalk", "ShortestPath", "WeisfeilerLehman"]
