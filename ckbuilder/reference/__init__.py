"""An independent float64 reference, and the harness that checks kernels against it.

verdict = check(instance, problem)      # seeded random arrays, on the instance's target
assert verdict, verdict.complaint
"""

from ckbuilder.reference.arrays import Arrays, CupyArrays, NumpyArrays, TorchArrays, arrays_for
from ckbuilder.reference.case import Case, Verdict
from ckbuilder.reference.random_case import check, make_case

__all__ = ["Arrays", "Case", "CupyArrays", "NumpyArrays", "TorchArrays", "Verdict", "arrays_for", "check", "make_case"]
