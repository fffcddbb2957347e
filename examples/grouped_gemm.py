"""A layer of four experts in one launch: from lists of matrices, and then packed."""

import numpy as np
from arrays import TARGET, download, random, report, upload

from ckbuilder import ConvolutionBuilder, GroupedGemmDescriptor

tokens, weights = [random(count, 256) for count in (70, 0, 300, 9)], random(4, 128, 256)
expected = np.concatenate([a.astype(np.float64) @ b.T for a, b in zip(tokens, weights, strict=True)])
instance = ConvolutionBuilder(GroupedGemmDescriptor(layout="RCR", dtype="fp16"), TARGET).build()

results = instance.run([upload(a) for a in tokens], list(upload(weights)))
report(instance, np.concatenate([download(each) for each in results]), expected)

ends = np.cumsum([len(a) for a in tokens], dtype=np.int32)
packed = instance.run(upload(np.concatenate(tokens)), upload(weights), offsets=upload(ends))
report(instance, packed, expected)
