"""The models, the shipped data files and the H100's timings agree with one another."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from ckbuilder.calibration.fit import observe
from ckbuilder.calibration.timings import TimingsFile
from ckbuilder.families import FAMILIES
from ckbuilder.families.common.coefficients import read_sections
from ckbuilder.folders import COEFFICIENTS
from ckbuilder.targets import _ARCHITECTURES

FILES = {target.coefficients for target in _ARCHITECTURES.values()}
NOT_TIMED = {"ConvBwdDataOverlapAdd", "DeviceDepthwiseConv_Blocked", "DeviceDepthwiseConv_Causal"}
NOT_TIMED |= {"DeviceExpertStep", "DeviceNormalizationFwd", "DeviceNormalizationBwdData"}
NOT_TIMED |= {"ConvDirect_Halo", "DeviceDepthwiseConv_BandedStrips"}
"""The families that docs/calibration.md names as missing from the H100's timings."""


def test_each_data_file_serves_some_architecture():
    assert {path.stem for path in COEFFICIENTS.iterdir()} == FILES


@pytest.mark.parametrize("name", sorted(FILES))
def test_a_data_file_has_exactly_the_fields_of_the_models_that_it_serves(name):
    has_wgmma = any(target.has_wgmma for target in _ARCHITECTURES.values() if target.coefficients == name)
    models = {family.coefficients for family in FAMILIES if has_wgmma or "Wgmma" not in family.name}
    expected = {model.section: {field.name for field in fields(model)} for model in models}
    assert len(expected) == len(models)  # No two share a section.
    path = COEFFICIENTS / f"{name}.json"
    assert {section: set(values) for section, values in json.loads(path.read_text()).items()} == expected
    assert read_sections(path) == json.loads(path.read_text())  # It is valid as a user's file, too.


def test_the_h100s_timings_can_still_be_fitted(empty_cache):
    file = TimingsFile(Path(__file__).parents[2] / "docs/measured/h100-timings.jsonl")
    assert not file.unreadable_lines
    timings = [timing for each in file.problems.values() for timing in each.timings]
    assert {timing.family for timing in timings} == {family.name for family in FAMILIES} - NOT_TIMED
    points = [point for each in observe(file.problems.values(), file.target) for point in each.points]
    assert len(points) == len(timings)
