"""Every check of `baton check --gpu`, in Triton's interpreter."""

import pytest

from baton.check.cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_kernels_pass(interpreted, case):
    case.run(interpreted)
