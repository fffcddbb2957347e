"""Decides which kernels run a call.

| module | job |
| --- | --- |
| `choice` | takes the first usable candidate of a ranking, or explains why there is none |
| `winners`, `keys` | the tuning file, whose winners go before the cost models' ranking |
| `plan_cache` | plans once for a class of sizes, and keeps that plan on disk |
| `background` | makes those plans in other processes, for a caller that will not wait |
| `stored` | the form in which that cache and bundles store a plan |
"""

from ckbuilder.selection.choice import Choice, choose, select

__all__ = ["Choice", "choose", "select"]
