"""Vision-language batches, whose pixels hold the images or videos of all samples, one after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches.layout import refuse
from oomguard.batches.stock.base import Hints, Spans, StockLayout

_PATCHES_IN_A_TOKEN = (1, 4, 9, 16)


class _Medium(NamedTuple):
    """The names that Transformers uses for images, or for videos."""

    pixels: str
    grid: str
    beside: str  # Another field with an entry for each image or video.
    token: str  # The attribute of the model's config with the token that stands for it.
    token_type: int  # Its value in `mm_token_type_ids`.


_MEDIA = (
    _Medium("pixel_values", "image_grid_thw", "image_sizes", "image_token_id", 1),
    _Medium("pixel_values_videos", "video_grid_thw", "second_per_grid_ts", "video_token_id", 2),
)


class _Shares(NamedTuple):
    """Where each sample's images begin, and where their rows of pixels do."""

    medium: _Medium
    images: list[int]
    pixels: list[int]


def names_in(fields: Mapping[str, Any]) -> set[str]:
    """The fields that this layout cuts."""
    return {name for one in _media_in(fields) for name in (one.pixels, one.grid, one.beside)} & fields.keys()


def _media_in(fields: Mapping[str, Any]) -> list[_Medium]:
    """Pixels without a grid count if they are a stack of images."""
    has_texts = fields.keys() & {"input_ids", "prompt_ids"}
    present = (medium for medium in _MEDIA if has_texts and isinstance(fields.get(medium.pixels), Tensor))
    return [
        one for one in present if isinstance(fields.get(one.grid), Tensor) or fields[one.pixels].ndim == 4
    ]


def find(fields: Mapping[str, Any], texts: StockLayout, hints: Hints) -> Vision | None:
    shares = []
    for medium in _media_in(fields):
        grid, pixels = fields.get(medium.grid), fields[medium.pixels]
        sizes = list(map(prod, grid.tolist())) if isinstance(grid, Tensor) else [1] * len(pixels)
        images = _first_images(fields, texts, medium, sizes, hints) if sum(sizes) == len(pixels) else None
        if images is None and (isinstance(grid, Tensor) or texts.rows != len(pixels)):
            refuse(f"its tokens do not show which sample each part of {medium.pixels} belongs to")
        images = images or list(range(len(pixels) + 1))
        if hints.is_sharded and len(set(images)) < len(images):
            refuse(f"some samples have no {medium.pixels}, and FSDP2's ranks must all run the same layers")
        starts = list(accumulate(sizes, initial=0))
        shares.append(_Shares(medium, images, [starts[image] for image in images]))
    return Vision(fields, texts, shares) if shares else None


def _first_images(
    fields: Mapping[str, Any], texts: StockLayout, medium: _Medium, sizes: list[int], hints: Hints
) -> list[int] | None:
    """The index of each sample's first image, and then the number of images. None if it is unclear.

    An image has tokens in its sample's text, in proportion to its patches.
    """
    if medium.token_type == 1 and "num_images" in fields:
        counts = [int(texts.cut(row, row + 1)["num_images"][0]) for row in range(texts.rows)]
        return list(accumulate(counts, initial=0)) if sum(counts) == len(sizes) else None
    name, token = "input_ids", getattr(hints.config, medium.token, None)
    if token is None and "mm_token_type_ids" in fields:
        name, token = "mm_token_type_ids", medium.token_type
    if not isinstance(fields.get(name), Tensor) or (token is None and medium.grid not in fields):
        return None
    samples = _count_tokens(texts, name)
    if token is not None:
        return _aligned([sample[token] for sample in samples], sizes)
    # Any token may be the one, if there is the right number of it. All that fit must then agree.
    totals = sum(samples, Counter[int]())
    candidates = [one for one in totals if any(totals[one] * n == sum(sizes) for n in _PATCHES_IN_A_TOKEN)]
    found = list(filter(None, (_aligned([sample[one] for sample in samples], sizes) for one in candidates)))
    return found[0] if found and all(one == found[0] for one in found) else None


def _count_tokens(texts: StockLayout, name: str) -> list[Counter[int]]:
    """How often each value occurs in each sample. It waits for the device once."""
    samples = [texts.cut(row, row + 1)[name].flatten() for row in range(texts.rows)]
    values, bounds = torch.cat(samples).tolist(), accumulate(map(len, samples), initial=0)
    return [Counter(values[start:stop]) for start, stop in pairwise(bounds)]


def _aligned(tokens: list[int], sizes: list[int]) -> list[int] | None:
    """Every sample must end where an image ends, measured in shares of all tokens and of all patches."""
    image_at = {patches * sum(tokens): index for index, patches in enumerate(accumulate(sizes, initial=0))}
    ends = [count * sum(sizes) for count in accumulate(tokens, initial=0)]
    return [image_at[end] for end in ends] if sum(tokens) and image_at.keys() >= set(ends) else None


class Vision(StockLayout):
    """A micro-batch has its samples' images. If they have none, it lacks those fields."""

    def __init__(self, fields: Mapping[str, Any], texts: StockLayout, shares: list[_Shares]) -> None:
        self._fields, self._texts, self._shares = fields, texts, shares

    @property
    def rows(self) -> int:
        return self._texts.rows

    @property
    def loads(self) -> Sequence[int]:
        ids, loads = self._fields.get("input_ids"), self._texts.loads
        tokens = ids.numel() if isinstance(ids, Tensor) else sum(loads)
        loads = [load * tokens // sum(loads) for load in loads]
        for medium, _, pixels in self._shares:
            each = 1 if medium.grid in self._fields else tokens // self.rows  # A guess for a whole image.
            loads = [load + each * (b - a) for load, (a, b) in zip(loads, pairwise(pixels), strict=True)]
        return loads

    def cut(self, start: int, stop: int) -> Any:
        part = self._texts.cut(start, stop)
        for medium, images, pixels in self._shares:
            for name, bounds in ((medium.pixels, pixels), (medium.grid, images), (medium.beside, images)):
                if images[start] == images[stop]:
                    part.pop(name, None)
                elif part.get(name) is not None:
                    part[name] = part[name][bounds[start] : bounds[stop]]
        return part

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        return self._texts.join(values, spans)
