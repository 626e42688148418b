"""The processor time of a call, for tests of how work grows with its input."""

import time
import timeit


def timed(call):
    """Seconds and result. Other threads and the collector, which `timeit` holds off, do not count:
    late in a run, one pass over pytest's heap takes longer than the work itself."""
    results = []
    seconds = timeit.timeit(lambda: results.append(call()), timer=time.thread_time, number=1)
    return seconds, results[0]
