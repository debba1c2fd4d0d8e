"""Reading what the `gpusample` command has printed."""

import re


def row(report, label):
    return re.search(rf"^{label}  +(.*)", report, re.MULTILINE)[1]


def percent(report, label):
    return float(row(report, label).partition("%")[0])


def check_refusal(result, message):
    status, _, errors = result
    assert status != 0
    assert re.fullmatch(rf"gpusample[ a-z]*: error: .*{message}.*\n", errors)
