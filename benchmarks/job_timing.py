"""Timing functions and the entry point of job processes.

The peers' virtual environment imports this module too, so it uses only the standard library.
"""

import json
import re
import statistics
import sys
import time
from pathlib import Path


def measure_median_latency_ms(function, inputs, warmup_count=0):
    """Call `function` on each input, and return the median latency after `warmup_count` calls."""
    latencies_ms = []
    for value in inputs:
        start_s = time.perf_counter()
        function(value)
        latencies_ms.append(1000 * (time.perf_counter() - start_s))
    return statistics.median(latencies_ms[warmup_count:])


def measure_mean_interval_ms(results, warmup_count):
    """Consume `results`, and return the mean interval between items after `warmup_count` items."""
    timestamps_s = [time.perf_counter() for _ in results][warmup_count:]
    return 1000 * (timestamps_s[-1] - timestamps_s[0]) / (len(timestamps_s) - 1)


def dispatch_job(*jobs):
    """Call the job named in argv[1] with the JSON arguments in argv[2].

    The result and the peak resident memory are printed as one line of JSON.
    """
    jobs_by_name = {job.__name__: job for job in jobs}
    result = jobs_by_name[sys.argv[1]](*json.loads(sys.argv[2]))
    # getrusage is unsuitable, because a process inherits ru_maxrss from its parent.
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({"result": result, "peak_mb": peak_kb / 1024}))
