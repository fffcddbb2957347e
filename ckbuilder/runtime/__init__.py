"""Launches a plan on a call's arrays."""
