"""Every check of `baton check --gpu`, in Triton's interpreter."""

import pytest

from baton.check.cases import CASES


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c.name, marks=[pytest.mark.slow] * c.large) for c in CASES]
)
def test_the_kernels_pass(interpreted, case):
    case.run(interpreted)
