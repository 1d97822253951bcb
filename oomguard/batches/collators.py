"""Cut the batches of stock collators, in which the samples are not simply the rows of every field.

Finding them reads values from the device, so it waits until a batch may have to be cut. A batch must be a
mapping, with `batch_dim` and `split` unset. Tiled images, as for LLaVA-NeXT, are cut only if each
sample has one.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence, Set
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches.layout import Cutter, lay_out, refuse
from oomguard.batches.tree import Branch, build
from oomguard.objects import is_array

Spans = Sequence[tuple[int, int]]


class Hints(NamedTuple):
    """What is known about a batch that its tensors do not show."""

    is_paired: bool = False  # Its collator puts all the chosen rows before all the rejected ones.
    config: Any = None  # The model's, which names the tokens that stand for images.
    is_sharded: bool = False  # Under FSDP2, every micro-batch must run the same layers.


class StockLayout(ABC):
    """Counts and cuts the samples of a batch that is a mapping."""

    @property
    @abstractmethod
    def rows(self) -> int:
        """The number of samples."""

    @property
    def loads(self) -> Sequence[int]:
        """The tokens and patches of each sample, or any equal numbers if all samples are of one size."""
        return [1] * self.rows

    @abstractmethod
    def cut(self, start: int, stop: int) -> Any:
        """A new mapping that the collator could have made from these samples."""

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        """Join one output of the micro-batches if it follows this layout. None leaves it to the usual way."""
        return None


class Rows(StockLayout):
    """A sample is a row of every field, except of those in `left_whole`, which an outer layout cuts."""

    def __init__(self, tree: Any, left_whole: Set[str]) -> None:
        self._tree, self._left_whole = tree, left_whole

    @cached_property
    def _laid_out(self) -> tuple[int, Cutter]:
        return lay_out(self._tree, dict.fromkeys(self._left_whole))

    @property
    def rows(self) -> int:
        return self._laid_out[0]

    def cut(self, start: int, stop: int) -> Any:
        return self._laid_out[1](start, stop)


# Texts that lie end to end, as `DataCollatorWithFlattening` and TRL's packing and `padding_free` make.

_OFFSETS = re.compile(r"cu_seq_?lens(_[qk])?")
_LONGEST = re.compile(r"max_(length|seq_?len)(_[qk])?")


def _find_packed(tree: Branch, fields: Mapping[str, Any]) -> Packed | None:
    """In one row the samples are its texts. Several rows are cut between rows, with their offsets."""
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    ids = tensors.get("input_ids", tensors.get("position_ids"))
    if ids is None or ids.ndim not in (1, 2):
        return None
    rows, width = (1, *ids.shape)[-2:]
    listed = [value.tolist() for name, value in tensors.items() if _OFFSETS.fullmatch(str(name))]
    offsets = sorted(set(listed[0])) if listed and isinstance(listed[0][0], int) else []
    if any(one != listed[0] for one in listed) or (listed and offsets[-1:] != [rows * width]):
        return None
    if rows > 1:
        row_starts = range(0, rows * width + 1, width)
        return Packed(tree, fields, row_starts, offsets, rows) if set(row_starts) <= set(offsets) else None
    offsets = offsets or _restarts(tensors, width)
    if len(offsets) < 3 or offsets[0] != 0:
        return None
    _refuse_labels_across_texts(tensors, offsets[1:-1])
    return Packed(tree, fields, offsets, offsets, rows)


def _restarts(tensors: Mapping[str, Tensor], width: int) -> list[int]:
    """Where the positions start again. Padding repeats positions too, but comes with a mask."""
    positions, mask = tensors.get("position_ids"), tensors.get("attention_mask")
    if positions is None or positions.numel() != width or width < 2:
        return []
    if mask is not None and mask.ndim <= 2 and not all(mask.flatten().tolist()):
        return []
    values = positions.flatten().tolist()
    return [index for index, value in enumerate(values) if value == values[0]] + [width]


def _refuse_labels_across_texts(tensors: Mapping[str, Tensor], starts: list[int]) -> None:
    """A cut would lose one target in hundreds, which a check in half precision might not notice."""
    ids, labels = tensors.get("input_ids"), tensors.get("labels")
    if ids is not None and labels is not None and labels.shape == ids.shape:
        tokens, targets = ids.flatten().tolist(), labels.flatten().tolist()
        if all(tokens[start] == targets[start] for start in starts):
            way_out = "Set the label of each text's first token to -100, or give `split=`."
            refuse("its texts are packed, and each learns to predict the start of the next", way_out=way_out)


class Packed(StockLayout):
    """`bounds` are the tokens at which the samples begin and end, and `offsets` those of all texts."""

    def __init__(
        self, tree: Branch, fields: Mapping[str, Any], bounds: Sequence[int], offsets: list[int], rows: int
    ) -> None:
        self._tree, self._fields, self._bounds, self._offsets = tree, fields, bounds, offsets
        self._is_flat = rows == 1
        for name, value in fields.items():
            self._cut_field(name, value, 0, self.rows)  # It refuses a field that it does not understand.

    @property
    def rows(self) -> int:
        return len(self._bounds) - 1

    @property
    def loads(self) -> Sequence[int]:
        return [stop - start for start, stop in pairwise(self._bounds)]

    def cut(self, start: int, stop: int) -> Any:
        part = build(self._tree)
        for name, value in self._fields.items():
            part[name] = self._cut_field(name, value, start, stop)
        return part

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        lengths = [self._bounds[stop] - self._bounds[start] for start, stop in spans]
        for dim in range(min(value.ndim for value in values) if self._is_flat else 0):
            if [value.shape[dim] for value in values] == lengths:
                return torch.cat(list(values), dim)
        return None

    def _cut_field(self, name: str, value: Any, start: int, stop: int) -> Any:
        first, last = self._bounds[start], self._bounds[stop]
        offsets = [offset - first for offset in self._offsets if first <= offset <= last]
        if _OFFSETS.fullmatch(str(name)) and isinstance(value, Tensor):
            return value.new_tensor(offsets)
        if _LONGEST.fullmatch(str(name)):
            longest = max(b - a for a, b in pairwise(offsets))
            return value.new_full(value.shape, longest) if isinstance(value, Tensor) else longest
        if isinstance(value, Branch) and value.is_sequence and len(value.children) == self.rows:
            return build(value)[start:stop]
        if not isinstance(value, Branch) and not (is_array(value) and value.ndim):
            return value
        part = self._cut_array(name, value, start, stop)
        return part - self._offsets.index(first) if name == "seq_idx" else part

    def _cut_array(self, name: str, value: Any, start: int, stop: int) -> Any:
        shape = getattr(value, "shape", ())
        along_tokens = [dim for dim, size in enumerate(shape) if self._is_flat and size == self._bounds[-1]]
        if along_tokens:
            tokens = slice(self._bounds[start], self._bounds[stop])
            dims = along_tokens if "mask" in str(name) else along_tokens[:1]  # A mask may be square.
            return value[tuple(tokens if dim in dims else slice(None) for dim in range(len(shape)))]
        if shape and shape[0] == self.rows:
            return value[start:stop]
        refuse(f"its texts are packed, but {name} has an entry neither for each token nor for each sample")


# TRL's preference batches, in which all the chosen rows come before all the rejected ones.

_FOR_EACH_PAIR = {"margin", "ref_chosen_logps", "ref_rejected_logps"}


def _pair_names(fields: Mapping[str, Any]) -> set[str]:
    """The fields with an entry for each pair, which this layout cuts."""
    ids = fields.get("input_ids")
    tensors = (name for name in _FOR_EACH_PAIR if isinstance(fields.get(name), Tensor))
    return {
        name for name in tensors if isinstance(ids, Tensor) and (2 * fields[name].numel(),) == ids.shape[:1]
    }


def _find_pairs(fields: Mapping[str, Any], rows: StockLayout, hints: Hints) -> Pairs | None:
    for_each_pair = _pair_names(fields)
    if not (hints.is_paired or for_each_pair or _halves_share_their_prompts(fields)):
        return None
    if rows.rows % 2:
        refuse(f"it should hold pairs of a chosen and a rejected row, but has {rows.rows} rows")
    return Pairs(rows, for_each_pair)


def _halves_share_their_prompts(fields: Mapping[str, Any]) -> bool:
    """This is how a batch for DPO shows itself in a loop of one's own. One with advantages is for GRPO."""
    ids, mask = fields.get("input_ids"), fields.get("completion_mask")
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor)) or fields.keys() & {"labels", "advantages"}:
        return False
    if ids.ndim != 2 or ids.shape != mask.shape or len(ids) % 2:
        return False
    prompts = [
        row[: marks.index(1)] if 1 in marks else row
        for row, marks in zip(ids.tolist(), mask.tolist(), strict=True)
    ]
    return all(prompts) and prompts[: len(ids) // 2] == prompts[len(ids) // 2 :]


class Pairs(StockLayout):
    """A sample is a pair, and a micro-batch again has its chosen rows first."""

    def __init__(self, rows: StockLayout, for_each_pair: set[str]) -> None:
        self._rows, self._for_each_pair = rows, for_each_pair

    @property
    def rows(self) -> int:
        return self._rows.rows // 2

    @property
    def loads(self) -> Sequence[int]:
        loads = self._rows.loads
        return [a + b for a, b in zip(loads[: self.rows], loads[self.rows :], strict=True)]

    def cut(self, start: int, stop: int) -> Any:
        part, rejected = self._rows.cut(start, stop), self._rows.cut(self.rows + start, self.rows + stop)
        for name, value in list(part.items()):
            if name in self._for_each_pair:
                part[name] = value[start:stop]
            elif isinstance(value, Tensor) and value is not rejected[name]:
                part[name] = torch.cat([value, rejected[name]])
            elif isinstance(value, list | tuple):
                part[name] = value + rejected[name]
        return part

    def join(self, values: Sequence[Tensor], spans: Spans) -> Tensor | None:
        if [value.shape[0] for value in values] != [2 * (stop - start) for start, stop in spans]:
            return None
        if len({value.shape[1:] for value in values}) > 1:
            return None
        chosen, rejected = zip(*(value.chunk(2) for value in values), strict=True)
        return torch.cat([*chosen, *rejected])


# Vision-language batches, whose pixels hold the images or videos of all samples, one after another.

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


def _media_names(fields: Mapping[str, Any]) -> set[str]:
    """The fields that this layout cuts."""
    return {name for one in _media_in(fields) for name in (one.pixels, one.grid, one.beside)} & fields.keys()


def _media_in(fields: Mapping[str, Any]) -> list[_Medium]:
    """Pixels without a grid count if they are a stack of images."""
    has_texts = fields.keys() & {"input_ids", "prompt_ids"}
    present = (medium for medium in _MEDIA if has_texts and isinstance(fields.get(medium.pixels), Tensor))
    return [
        one for one in present if isinstance(fields.get(one.grid), Tensor) or fields[one.pixels].ndim == 4
    ]


def _find_vision(fields: Mapping[str, Any], texts: StockLayout, hints: Hints) -> Vision | None:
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


def find(tree: Any, hints: Hints) -> StockLayout | None:
    """Return the layout of this batch's tree, or None if it has no special one. May raise `CannotSplit`.

    Each layout cuts its own fields and leaves the others to the one inside it, so that they combine.
    """
    if not (isinstance(tree, Branch) and issubclass(tree.type, MutableMapping)):
        return None
    fields = tree.members()
    media, of_pairs = _media_names(fields), _pair_names(fields)
    plain = Rows(tree, media | of_pairs)
    texts = {name: value for name, value in fields.items() if name not in media}
    layout: StockLayout = _find_packed(tree, texts) or plain
    layout = _find_vision(fields, layout, hints) or layout
    layout = _find_pairs(fields, layout, hints) or layout
    return None if layout is plain else layout
