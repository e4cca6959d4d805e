"""Lazy tensors, which turn a caller's own loading code into boxes for the engine.

docs/architecture.md describes how the parts fit together.
"""
