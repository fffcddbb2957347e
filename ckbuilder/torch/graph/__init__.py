"""Captures a module's `forward` as a graph, and rewrites that for our kernels."""
