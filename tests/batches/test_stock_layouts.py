"""A cut of a stock collator's batch is what that collator makes of the same samples."""

import pytest
import torch
import transformers
from trl.trainer.dpo_trainer import DataCollatorForPreference

from oomguard.batches import Batch, Hints

LENGTHS = [3, 7, 2, 5]
SPANS = [(0, 1), (1, 3), (2, 4), (0, 4)]


def laid_out(data):
    return Batch(data).detect_layout(Hints())


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize(("start", "stop"), SPANS)
def test_flattened_texts(start, stop, with_offsets):
    extras = {"return_flash_attn_kwargs": with_offsets, "return_seq_idx": with_offsets}
    collate = transformers.DataCollatorWithFlattening(**extras)
    samples = [{"input_ids": torch.randint(9, (length,)).tolist()} for length in LENGTHS]

    batch = laid_out(collate(samples))

    assert batch.rows == 4 and list(batch.loads()) == LENGTHS
    torch.testing.assert_close(batch.cut(start, stop), collate(samples[start:stop]))


def test_packed_texts_that_predict_each_other_are_not_cut():
    ids = torch.arange(6)[None]

    batch = laid_out({"input_ids": ids, "labels": ids, "position_ids": ids % 3})

    assert batch.rows is None and "Set the label of each text's first token to -100" in batch.refusal


@pytest.mark.parametrize(("start", "stop"), SPANS)
def test_pairs(start, stop):
    collate = DataCollatorForPreference(pad_token_id=0)
    pairs = [
        {"prompt_ids": [row + 1, 9], "chosen_ids": [10 + row], "rejected_ids": [20 + row]}
        | {"ref_chosen_logps": float(row), "ref_rejected_logps": -float(row)}
        for row in range(4)
    ]

    batch = laid_out(collate(pairs))

    assert batch.rows == 4
    torch.testing.assert_close(batch.cut(start, stop), collate(pairs[start:stop]))


def with_videos(samples):
    """Each sample is a list of grids, and has one token of type 2 for four patches."""
    types = [[2] * sum(t * h * w // 4 for t, h, w in grids) for grids in samples]
    types = torch.tensor([row + [0] * (12 - len(row)) for row in types])
    grids = [grid for sample in samples for grid in sample]
    batch = {"input_ids": types + 5, "mm_token_type_ids": types}
    if grids:
        pixels = torch.cat([torch.full((t * h * w, 3), float(h)) for t, h, w in grids])
        batch |= {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor(grids)}
    return batch


@pytest.mark.parametrize(("start", "stop"), [*SPANS, (1, 2)])
def test_several_videos_or_none(start, stop):
    samples = [[(2, 2, 2)], [], [(1, 4, 2), (2, 6, 2)], [(1, 8, 2)]]

    batch = laid_out(with_videos(samples))

    assert list(batch.loads()) == [20, 12, 44, 28]
    torch.testing.assert_close(batch.cut(start, stop), with_videos(samples[start:stop]))


def test_pixels_that_no_tokens_account_for_are_not_cut():
    data = with_videos([[(1, 2, 2)], [(1, 4, 4)]])
    data["mm_token_type_ids"][0, 5] = 2

    assert "do not show which sample" in laid_out(data).refusal
