import pytest

from tests.distributed.workers import Workers


@pytest.fixture(scope="session")
def _workers():
    workers = Workers(2)
    yield workers
    workers.close()


@pytest.fixture
def on_ranks(_workers, device, tmp_path):
    """`on_ranks(function, *args)` calls it on two gloo ranks, and returns the result of each."""
    return lambda function, *args, **kwargs: _workers.call(tmp_path, function, args, kwargs)
