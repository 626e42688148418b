"""The kernel tests once more, on libraries built with AddressSanitizer and UBSan."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.kernels.cpu.library import runnable_variants
from tests.rig import sanitized

pytestmark = pytest.mark.slow


def python(*arguments, library=""):
    return subprocess.run(
        [sys.executable, *arguments],
        env=sanitized.environment() | {sanitized.LIBRARY: str(library)},
        cwd=sanitized.ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    for name in ("libasan.so", "libubsan.so"):
        if not sanitized.runtime(name):
            pytest.skip(f"the C++ compiler has no {name}")
    folder = tmp_path_factory.mktemp("sanitized")
    variants = dict.fromkeys([*sanitized.MODELLED, *runnable_variants()])
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda variant: sanitized.build(variant, folder), variants))


def test_the_kernel_tests_pass_under_the_sanitizers(libraries):
    def run(library):
        # Without -s, a report would be lost with the process.
        options = "-q", "-s", "-p", "no:cacheprovider", "-k", "sanitized"
        return python("-m", "pytest", "tests/kernels", *options, library=library)

    with ThreadPoolExecutor(2) as pool:
        for library, result in zip(libraries, pool.map(run, libraries), strict=True):
            assert result.returncode == 0, f"{library.stem}: {result.stdout[-8000:]}"


@pytest.mark.parametrize(
    ("fault", "report"),
    [("short", "AddressSanitizer: heap-buffer-overflow"), ("misaligned", "misaligned address")],
    ids=["asan", "ubsan"],
)
def test_a_tensor_that_is_one_item_short_or_misaligned_is_caught(libraries, fault, report):
    result = python("-m", "tests.rig.sanitized", libraries[-1], fault)
    assert result.returncode and report in result.stdout, result.stdout
