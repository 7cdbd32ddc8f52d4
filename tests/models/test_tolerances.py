"""The tolerances lie between rounding noise and faults. These tests need no binary.

Their outcome depends only on the files that `support.calibrated` lists, so they are skipped while those are as they
were when the tests last passed. scripts/calibrate.sh runs them and records that.
"""

import pytest

from support import calibrated
from support.agreement import Distance
from support.cases import CASES
from support.noise import Rounding

pytestmark = pytest.mark.skipif(calibrated.is_current(), reason="has passed with these very inputs")


@pytest.mark.parametrize("name", CASES)
def test_imitated_rounding_is_well_inside_the_tolerance(subjects, name):
    subject = subjects(name)
    roundings = {tolerance: rounding for rounding, tolerance in subject.case.tolerances.items()}
    for tolerance, rounding in roundings.items():
        noise = subject.noise(rounding)
        assert noise.stretch > 0
        assert not noise.exceeds(Distance(tolerance.stretch / 1.5, tolerance.single / 1.5)), rounding


@pytest.mark.parametrize(
    ("name", "fault", "rounding"),
    [
        pytest.param(name, fault, rounding, id=f"{name}-{fault.__name__}")
        for name, case in CASES.items()
        for faults, rounding in ((case.faults, Rounding.GPU), (case.fine_faults, Rounding.FP32))
        for fault in faults
    ],
)
def test_planted_fault_is_well_outside_the_tolerance(subjects, name, fault, rounding):
    subject = subjects(name)
    tolerance = subject.case.tolerances[rounding]
    assert subject.effect_of(fault).exceeds(Distance(tolerance.stretch * 1.5, tolerance.single * 1.5))
