"""What `import ckbuilder` gives a user, and a user's type checker."""

import subprocess
import sys
from pathlib import Path

import pytest

import ckbuilder

ROOT = Path(__file__).parent.parent


def test_torch_needs_no_import_of_its_own(needs):
    needs("torch")
    assert ckbuilder.__getattr__("torch").convert
    assert not hasattr(ckbuilder, "torhc")


@pytest.mark.full
def test_a_type_checker_takes_the_forms_that_the_manual_uses(tmp_path):
    script = """
import ckbuilder as ck
ck.ProblemDescriptor(direction="forward", layout="NHWC", dtype="fp16", padding=1, implementation={"split_k": 2})
ck.GroupedGemmDescriptor(layout="RCR", dtype="bf16", sizes=[[1, 2, 3]], implementation=ck.Implementation(pipeline="V1"))
ck.ColumnToImageDescriptor(layout="NCHW", dtype="fp32", input_size=8)
ck.ImageToColumnDescriptor(layout=ck.Layout.NCHW, dtype=ck.DataType.FP32, stride=2)
"""
    (tmp_path / "user.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "user.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
