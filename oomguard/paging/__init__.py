"""This package is the one way from a GPU to the host.

A storage is **offloaded** while it lies in the **host pool**: pinned CPU memory in which it stays valid for
CUDA (`pool.py`). Each GPU has a **page table** that decides which storages lie there (`page_table.py`). The
**pager** sees each operator, and makes room for it (`pager.py`). It is idle until memory runs out, and
**active** from then on. `scope.py` puts a block of code under it.

Without the pager, `offloader.py` moves what a step seldom reads, and `activations.py` what autograd saves.
"""
