"""Refuse each allocation of a short run through `Guard`, and compare with the run that has no guard."""

from functools import partial

import pytest
import torch
from torch import optim

from tests.cuda.loops import Loop, sweep

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device")]

SGD = partial(optim.SGD, lr=0.1, momentum=0.9)
# In 16 bits a split batch rounds otherwise. A step that was lost or made twice would be 100 times as far.
LOOPS = {
    "default AdamW": (Loop(), 1e-9),
    "a window of batches from the host": (Loop(window=2, on_host=True), 1e-9),
    "a split batch": (Loop(steps=1, options={"micro_batch_size": 4}), 1e-9),
    "checkpointing": (Loop(options={"remedies": ["checkpointing"]}), 0),
    "fp16 with a scaler": (Loop(SGD, torch.float16), 2e-4),
    "fp16 with a fused optimizer": (Loop(partial(SGD, fused=True), torch.float16), 2e-4),
    "bf16": (Loop(SGD, torch.bfloat16), 1e-3),
}


@pytest.mark.parametrize("name", LOOPS)
def test_any_allocation_may_fail(name):
    assert sweep(*LOOPS[name]) > 50
