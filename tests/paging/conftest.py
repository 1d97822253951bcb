import gc
from importlib.util import find_spec

import pytest

from oomguard.paging.page_table import page_tables

# `-m cuda` must work in a bare checkout.
collect_ignore = (
    [] if all(map(find_spec, ["lightning", "accelerate", "transformers"])) else ["test_run_once.py"]
)


@pytest.fixture(autouse=True)
def _page_tables_as_new():
    """A page table remembers that its pool has failed."""
    yield
    gc.collect()
    for index, table in list(page_tables.items()):
        table.pool.trim()
        table.adopt_later(())  # Its next scan is due at once.
        if table.pool.why_unavailable(runs_test=False):
            del page_tables[index]
