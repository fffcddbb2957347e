"""A whole mixture-of-experts layer in four calls, none of which waits for the host."""

import numpy as np
from arrays import TARGET, random, report, upload

from ckbuilder import ConvolutionBuilder, ExpertStepDescriptor, GroupedGemmDescriptor

tokens, width, expert_width, experts, top_k = 50, 64, 32, 8, 2
x, scores = random(tokens, width), random(tokens, experts, dtype=np.float32)
gate_up, down = random(experts, 2 * expert_width, width) / 8, random(experts, width, expert_width) / 8
index = np.argsort(-scores)[:, :top_k].astype(np.int32)
weights = np.take_along_axis(scores, index, 1)


def build(problem):
    return ConvolutionBuilder(problem, TARGET).build()


sort = build(ExpertStepDescriptor(step="sort", experts=experts))
project_up = build(GroupedGemmDescriptor(layout="RCR", dtype="fp16", gather="a", gate="swiglu"))
project_down = build(GroupedGemmDescriptor(layout="RCR", dtype="fp16"))
add_up = build(ExpertStepDescriptor(step="sum", dtype="fp16"))

rows, offsets, positions = sort.run(upload(index))
hidden = project_up.run(upload(x), upload(gate_up), offsets=offsets, rows=rows)
y = project_down.run(hidden, upload(down), offsets=offsets)
result = add_up.run(y, positions, upload(weights))

gate, up = np.split(np.einsum("tknd,td->tkn", gate_up[index], x.astype(np.float64)), 2, axis=2)
expected = np.einsum("tkdn,tkn,tk->td", down[index], gate / (1 + np.exp(-gate)) * up, weights)
report(project_up, result, expected, tolerance=2e-3)  # It was rounded three times.
