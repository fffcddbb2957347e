"""Cut an image into overlapping patches, and sum them back."""

import numpy as np
from arrays import TARGET, random, report, upload, windows

from ckbuilder import ColumnToImageDescriptor, ConvolutionBuilder, ImageToColumnDescriptor

image = random(2, 28, 28, 32, dtype=np.float32)
window = {"layout": "NHWC", "dtype": "fp32", "input_size": 28, "filter_size": 3, "padding": 1}

unfold = ConvolutionBuilder(ImageToColumnDescriptor(**window), TARGET).build()
columns = unfold.run(upload(image))
report(unfold, columns, windows(image, 3, 1).transpose(0, 1, 2, 4, 5, 3).reshape(2 * 28 * 28, -1), tolerance=0)

fold = ConvolutionBuilder(ColumnToImageDescriptor(**window), TARGET).build()
overlaps = windows(np.ones_like(image), 3, 1).sum(axis=(-2, -1))
report(fold, fold.run(columns), image * overlaps, tolerance=1e-6)
