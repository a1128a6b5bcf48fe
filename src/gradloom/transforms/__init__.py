"""Transforms of functions: differentiation and compilation."""
