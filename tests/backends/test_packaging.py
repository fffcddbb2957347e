"""The wheel is whole, and works from anywhere."""

import shutil
import subprocess
import sys

from backends import tiny

ROOT = tiny.TESTS.parent
FOLDERS = ("ckbuilder", "kernel_src", "problem_specs")


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_an_installed_wheel_has_every_file_and_finds_its_data(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"  # A copy, since setuptools builds in the tree.
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, source], check=True)
    shutil.rmtree(source)

    data = {name / path for name in FOLDERS[1:] for path in files(ROOT / name)}
    assert files(site / "ckbuilder") == files(ROOT / "ckbuilder") | data

    script = """
        import os, sys
        os.chdir(sys.argv[1])
        import numpy as np
        from ckbuilder import ConvolutionBuilder, ProblemDescriptor, folders

        print(folders.KERNEL_SOURCES.parent, {"torch", "cupy", "hip"} & set(sys.modules))
        instance = ConvolutionBuilder(ProblemDescriptor(layout="NWC", dtype="fp32"), "host").build()
        print(instance.run(np.ones((1, 4, 2), "f"), np.ones((1, 3, 2), "f")).ravel().tolist())
    """
    assert tiny.python(script, tmp_path, PYTHONPATH=site) == f"{site / 'ckbuilder'} set()\n[6.0, 6.0]"
    assert "bench" in tiny.python(site / "bin/ckbuilder", "--help", PYTHONPATH=site)
