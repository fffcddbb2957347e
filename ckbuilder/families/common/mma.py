"""Chooses the matrix instructions and dot products that give a problem the precision that it asks for."""

from ckbuilder.codegen.program import Program, literal
from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.problem import Gemm, GroupedGemmDescriptor, Implementation, ProblemDescriptor
from ckbuilder.problem.models import subnormal_mode
from ckbuilder.targets import MatrixInstruction, Target

# The type that each `subnormals` mode converts fp16 operands to, on a chip whose fp16 instructions flush them.
_SUBNORMAL_CONVERSIONS = {"flush": None, "keep": Element.FP32, "bf16": Element.BF16}


def matrix_instructions(
    problem: ProblemDescriptor | GroupedGemmDescriptor, target: Target
) -> tuple[MatrixInstruction, ...]:
    """The target's instructions for the problem's type and precision. Raises `Decline` if there is none.

    The caller still has to pick by `fast_sums`, since Hopper serves that request with `wgmma` instead.
    """
    how, element = problem.implementation or Implementation(), problem.dtype.element(target.fp8)
    if problem.gemm is Gemm.DL:
        raise Decline('gemm="dl" asks for no matrix cores')
    if problem.gemm is Gemm.WMMA and not any(each.lanes.startswith("Rdna") for each in target.matrix):
        raise Decline(
            f'gemm="wmma" needs RDNA3 or RDNA4 (gfx11, gfx12), and the target is {target.name}: use gemm="auto"'
        )
    if how.tf32 and element is not Element.FP32:
        raise Decline("implementation.tf32 goes with fp32 operands: leave it out")
    if how.fast_sums and element is not target.fp8:
        raise Decline("implementation.fast_sums goes with fp8 operands: leave it out")
    found = [each for each in target.matrix if each.element is element and each.tf32 == how.tf32]
    if not found and element is Element.FP64:
        raise Decline('fp64 runs on matrix cores only on gfx90a, gfx942 and gfx950: use gemm="auto" or "dl"')
    if not found:
        kind = "tf32" if how.tf32 else element.value
        remedy = "leave out implementation.tf32" if how.tf32 else 'use gemm="auto" or "dl"'
        if not how.tf32 and any(each.tf32 and each.element is element for each in target.matrix):
            remedy += ", or allow TF32 with implementation.tf32"
        raise Decline(f"{target.name} has no matrix instruction for {kind}: {remedy}")
    if element is Element.FP16 and target.flushes_subnormals:
        found = [each for each in found if each.converts_to is _SUBNORMAL_CONVERSIONS[subnormal_mode(problem)]]
    return tuple(found)


def dot_instruction(problem: ProblemDescriptor | GroupedGemmDescriptor, target: Target) -> str | None:
    """The packed dot product for the problem's type, or None if the kernel has to widen each element and use FMAs."""
    element = problem.dtype.element(target.fp8)
    if element is Element.FP16 and target.flushes_subnormals and subnormal_mode(problem) != "flush":
        return None
    return dict(target.dots).get(element)


def _builtin_arguments(instruction: MatrixInstruction) -> str:
    if instruction.name.endswith("f8f6f4"):
        # Each operand's format comes first. Scales that are the constant 0 select the instruction that has none.
        number_format = int(instruction.element is Element.BF8_OCP)
        return f"a, b, c, {number_format}, {number_format}, 0, 0, 0, 0"
    if instruction.lanes == "Cdna":
        return "a, b, c, 0, 0, 0"
    signed = literal(instruction.element is Element.INT8)
    return f"{signed}, a, {signed}, b, c, false" if instruction.element.is_integer else "a, b, c"


def write_matrix_op(
    program: Program, instruction: MatrixInstruction, has_short_sums: bool = False, fragment_k: int | None = None
) -> str:
    """The C++ type of `common/mma.hpp` that multiplies with this instruction.

    A kernel that `has_short_sums` adds them up in fp32 itself, so the instruction's results need no promotion.
    `fragment_k` is the K of a fragment, for a kernel that does not read fragments as 16-byte chunks.
    """
    element = instruction.element
    program.macros["CK_MMA_NAME"] = instruction.name
    if program.target.compiler == "amdgpu":
        program.macros["CK_MMA_ARGUMENTS(a, b, c)"] = _builtin_arguments(instruction)
        program.macros["CK_MMA_WORD"] = instruction.word
    lanes = "CdnaFp64" if element is Element.FP64 else instruction.lanes
    if instruction.splits:
        return f"SplitOp<{lanes}<{instruction.size}>, {instruction.k}>"
    arguments = (
        f"{lanes}<{instruction.size}>",
        element.cpp,
        str(instruction.k),
        literal(instruction.tf32),
        (instruction.converts_to or element).cpp,
        literal(instruction.fast_sums and not has_short_sums),
        *([str(fragment_k)] if fragment_k else []),
    )
    return f"MmaOp<{', '.join(arguments)}>"
