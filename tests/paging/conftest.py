import gc

import pytest

from oomguard.paging.card import cards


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
