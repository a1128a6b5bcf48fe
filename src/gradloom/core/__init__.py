"""Tensors, tracing, trees and modules: what every layer above builds on."""
