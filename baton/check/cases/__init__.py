"""The GPU back end's correctness checks. The test suite runs them in Triton's interpreter.

A new kernel gets a case in one of these modules.
"""

from baton.check.cases import attention, rowwise, sampling, steps

CASES = [*rowwise.CASES, *attention.CASES, *sampling.CASES, *steps.CASES]
