"""Runs a gfx942 bundle with CuPy-ROCm over the stand-in runtime, with no hiprtc: `hip_bundle.py FOLDER`."""

import sys
from types import SimpleNamespace

import cupy as cp
from backends import standin

from ckbuilder import ConvolutionBuilder
from ckbuilder.backends import CPU, compilation
from ckbuilder.reference import make_case
from tuning.problems import CONV

del compilation._COMPILERS["hip"]
# The stand-in executes the host's build of a kernel's source, which a bundle does not hold.
modelled = ConvolutionBuilder(CONV, "gfx942")
(source,) = (launch.kernel for launch in modelled.candidates()[0]._plan().launches)
standin.CPU = SimpleNamespace(load=lambda _, target: CPU.load(source, target))
runtime = standin.Runtime()

case = make_case(CONV)
instance = ConvolutionBuilder(CONV).build(bundle=sys.argv[1])
named = case.arguments | {"bias": cp.asarray(case.arguments["bias"])}
verdict = case.compare(instance.run(*map(cp.asarray, case.operands), **named).get())
assert verdict, verdict.complaint
assert instance.target.startswith("gfx942:") and len(runtime.launches) == 1
