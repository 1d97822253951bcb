"""A pytest plugin: which tests run on CUDA, on a real GPU and on the emulated one."""

import os
import re

import pytest
import torch

from tests import emucuda

CUDA_FOLDERS = ("cuda", "emucuda", "paging")
SLOW_ON_CUDA = pytest.mark.cpu_only("The emulator has time for the main cases only.")


def NEEDS_A_HOST(test):
    """The test moves tensors to the host, which frees nothing on a CPU."""
    return pytest.mark.emulated(pytest.mark.any_device(test))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips")


def pytest_configure():
    if emucuda.active() and "PYTEST_XDIST_WORKER" in os.environ:
        emucuda.use_own_cards()


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` must work in a bare checkout, which lacks the libraries that other tests import."""
    if not config.option.markexpr.startswith("cuda") or not collection_path.match("test_*.py"):
        return None
    if emucuda.active() and re.search(
        r"mark\.(any_device|emulated)|NEEDS_A_HOST", collection_path.read_text()
    ):
        return None
    return collection_path.parent.name not in CUDA_FOLDERS or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test for the other kind of GPU is deselected, so that a skip always means that something is amiss."""
    if emucuda.active():
        for item in items:
            if item.get_closest_marker("any_device") and not item.get_closest_marker("cpu_only"):
                item.add_marker(pytest.mark.cuda)
                item.add_marker(pytest.mark.emulated)
    unfit = [] if emucuda.active() else ["emulated"]
    if torch.cuda.is_available() and "Emulated" in torch.cuda.get_device_name():
        unfit.append("hardware")
    deselected = [item for item in items if any(map(item.get_closest_marker, unfit))]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if not any(map(item.get_closest_marker, unfit))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item.config)


def _failed_if_skipped(report, config):
    if report.skipped and config.option.no_skips:
        report.outcome, report.longrepr = "failed", f"Skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _tensors_on_the_device(request):
    """Under the emulator, a test that is marked `any_device` makes its models and batches on the GPU.

    With `default_device=False` it makes them on the host, and leaves the move to its Trainer.
    """
    mark = request.node.get_closest_marker("any_device")
    if not (emucuda.active() and mark and mark.kwargs.get("default_device", True)):
        yield
        return
    with torch.device("cuda"):
        yield


@pytest.fixture
def device_asserts():
    """For a test that hands a kernel a bad index on purpose."""


@pytest.fixture(autouse=True)
def _no_device_side_assert(request):
    """One test's assert must not fail all the later ones, nor pass because its error was caught."""
    if not emucuda.active():
        yield
        return
    with emucuda.counting() as added:
        yield
    emucuda.clear_assert()
    assert not added["asserts"] or "device_asserts" in request.fixturenames, "A kernel has asserted."
