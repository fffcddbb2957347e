"""Choices that are made ahead of a call: tuned winners, and bundles of compiled kernels."""
