"""Shapes and coordinate transforms: how each problem becomes a matrix product or a gathered sum over views."""
