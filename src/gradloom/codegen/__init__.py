"""The kernel language: typed expressions and loops that write LLVM IR, for any back end."""

from gradloom.codegen.builder import Builder, Index, Pointer, Variable
from gradloom.codegen.expr import Expr

__all__ = ["Builder", "Expr", "Index", "Pointer", "Variable"]
