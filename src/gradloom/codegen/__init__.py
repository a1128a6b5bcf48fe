"""The kernel language: typed expressions and loops that write LLVM IR, for any back end."""

from gradloom.codegen.builder import Builder, Index, Pointer, Variable
from gradloom.codegen.expr import Expr
from gradloom.codegen.refs import Grid, Ref

__all__ = ["Builder", "Expr", "Grid", "Index", "Pointer", "Ref", "Variable"]
