"""The AMD launch path: real hiprtc and the real CuPy-ROCm wheel, over a stand-in for the HIP runtime."""

from pathlib import Path

import pytest

from backends import standin, tiny


@pytest.fixture(scope="module")
def libraries(needs, tmp_path_factory):
    needs("hiprtc")
    folder = tmp_path_factory.mktemp("standin")
    standin.build(Path(needs("cupy-rocm")).parent.parent, folder)
    return folder


@pytest.mark.parametrize("scenario", ["arrays", "launches", "readme_example", "grouped_gemm", "backward_weight"])
@pytest.mark.sample(every=2)
def test_over_the_stand_in(needs, libraries, scenario):
    script = Path(__file__).with_name("hip_scenarios.py")
    tiny.python(script, scenario, python=needs("cupy-rocm"), LD_LIBRARY_PATH=libraries)


@pytest.mark.parametrize("scenario", ["ordering", "lifetime", "read_only", "capture", "cupy_13"])
@pytest.mark.sample(every=2)
def test_foreign_arrays_and_streams(needs, libraries, scenario):
    script = Path(__file__).with_name("foreign_scenarios.py")
    tiny.python(script, scenario, python=needs("cupy-rocm"), LD_LIBRARY_PATH=libraries)
