"""Refitting the cost models: `sampling` picks what to time, `measuring` times it, `timings` keeps it, `fit` fits."""
