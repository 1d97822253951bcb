import gc
from importlib.util import find_spec

import pytest

from oomguard.paging.card import cards

# `-m cuda` must work in a bare checkout.
collect_ignore = (
    [] if all(map(find_spec, ["lightning", "accelerate", "transformers"])) else ["test_run_once.py"]
)


@pytest.fixture(autouse=True)
def _cards_as_new():
    """A card remembers that its pool has failed."""
    yield
    gc.collect()
    for index, card in list(cards.items()):
        card.pool.trim()
        card.adopt_later(())  # Its next census is due at once.
        if card.pool.obstacle(runs_test=False):
            del cards[index]
