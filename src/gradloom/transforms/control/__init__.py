"""Branches and loops that compile and differentiate.

Each is one node that holds graphs. Its first `carried` results are new contents for its first operands.
"""

from gradloom.transforms.control.branching import cond, switch
from gradloom.transforms.control.looping import scan, while_loop

__all__ = ["cond", "scan", "switch", "while_loop"]
