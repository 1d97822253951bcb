"""A pytest plugin: a run is quick unless it is given `--full`.

A quick run refuses every seventh allocation of a sweep, draws a seventh of the generated examples, and
leaves out the tests that are marked `slow`, except in a file that the command names.
"""

import os

import pytest

_FULL = "FULL_TEST_RUN"  # An environment variable, so that the ranks of a distributed test see it too.


def stride():
    """A sweep takes one of this many cases."""
    return 1 if os.environ.get(_FULL) else 7


def examples(count):
    """How many examples to generate, if a full run takes `count`."""
    return count // stride()


def slow_except(quick, cases):
    """The values of one parameter, of which a quick run takes only those in `quick`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests too, and every case of a sweep")


def pytest_configure(config):
    os.environ[_FULL] = "1" if config.option.full else ""


def pytest_collection_modifyitems(session, config, items):
    def is_wanted(item):
        return config.option.full or not item.get_closest_marker("slow") or session.isinitpath(item.path)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
