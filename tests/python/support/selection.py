"""A pytest plugin: which tests a build leaves out, and which skips CI accepts."""

import re

import pytest

from support.gpus import REAL
from support.native import SANITIZED

# Under --strict-skips any other skip is a failure: what that test lacks is CI's to provide.
ALLOWED_SKIPS = {
    r"/proc/cpuinfo lacks .*": "no processor has every instruction set",
    r"it emulates other processors from x86-64": "Debian's cross compiler is installed only there",
    r"needs (verl|ROLL, in BERTH_ROLL)": "`make test-trainers` gives each an environment",
    r"BERTH_SENDERS has no .*": "other projects' code is not in the repository",
    r"BERTH_TEST_DATA does not name .*": "other projects' files are not in the repository",
    r"ibm-granite/.* is not in the Hugging Face cache": "only `make run` downloads its 2.7 GB",
}

# A test with one of these marks has no meaning here, so it is deselected and not skipped.
LEFT_OUT = {"real_gpu": not REAL, "stand_in": REAL, "unsanitized": SANITIZED}


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips", action="store_true", help="fail on a skip that ALLOWED_SKIPS lacks"
    )
    parser.addoption(
        "--packages", action="store_true", help="also build and install the Python packages"
    )


def pytest_collection_modifyitems(config, items):
    marks = LEFT_OUT | {"packages": not config.option.packages}
    kept, dropped = [], []
    for item in items:
        is_left_out = any(marks.get(mark.name) for mark in item.iter_markers())
        (dropped if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def judged(report, config):
    if report.skipped and config.option.strict_skips:
        is_expected_failure = hasattr(report, "wasxfail")
        reason = "xfail" if is_expected_failure else report.longrepr[2].removeprefix("Skipped: ")
        if not any(re.fullmatch(allowed, reason) for allowed in ALLOWED_SKIPS):
            vars(report).pop("wasxfail", None)
            report.outcome = "failed"
            report.longrepr = f"Skipped for a reason that ALLOWED_SKIPS lacks: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)
