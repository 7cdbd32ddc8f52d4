"""`tandem doctor` sees this machine as it is. diagnosis_test.cpp covers the machines that this one is not."""

import json
import os
import re
import resource

from support import hardware
from support.server import run


def test_it_finds_the_limits_that_it_was_started_under():
    first = min(os.sched_getaffinity(0))

    def confine():
        os.sched_setaffinity(0, {first})
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))

    result = run("doctor", "--json", preexec_fn=confine)
    report = json.loads(result.stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert result.returncode == (not report["healthy"])
    assert "4096 bytes" in found["locked memory"]["text"]
    if os.cpu_count() > 1:
        assert f"Only 1 of {os.cpu_count()} " in found["processors"]["text"]
        assert "taskset" in found["processors"]["remedy"] or "quota" in found["processors"]["remedy"]
    assert re.match(r"RAM is read at \d+ GB/s, by 1 core", found["ram bandwidth"]["text"])
    assert (found["driver"]["verdict"] == "ok") == ("gpu bandwidth" in found) == hardware.has_gpu()
    assert ("avx2" in found["instructions"]["text"]) == (hardware.has_avx2() and not hardware.has_avx512())
