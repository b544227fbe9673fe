"""Other views of a few images, for distillation: the float model gives each its own targets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxq.calibrate.pixels import channel_axis
from onnxq.data import Batch, Dataset
from onnxq.data.dataset import generator
from onnxq.graph.interface import Array, Feed
from onnxq.train import TUNING


def are_photographs(feed: Feed) -> bool:
    """Whether a crop or a mirror image of them is a sample that the model could meet.

    One channel may hold a digit or a spectrogram, and a second input may refer to places.
    """
    images, *others = feed.values()
    axis = channel_axis(images) if isinstance(images, np.ndarray) else None
    return not others and axis is not None and images.shape[axis] > 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Views(Dataset):
    """Its batches are those of the samples, if it has the `originals`, and then each view's."""

    seed: int
    views: int  # of each sample
    originals: bool
    mixed: bool  # with other samples (mixup), which leads further from what a fit has seen

    @classmethod
    def of(
        cls, data: Dataset, seed: int, views: int = 1, originals: bool = False, mixed: bool = True
    ) -> Self:
        return cls(**vars(data), seed=seed, views=views, originals=originals, mixed=mixed)

    def batches(self, size: int) -> Iterator[Batch]:
        random = generator(self.seed, f"Views {self.order[0]}")
        if self.originals:
            yield from super().batches(size)
        for _ in range(self.views):
            for batch in super().batches(size):
                feed = {n: _viewed(images, random, self.mixed) for n, images in batch.feed.items()}
                yield replace(batch, feed=feed, labels=None, targets=None)


def _viewed(images: Array, random: np.random.Generator, mixed: bool) -> Array:
    sides = (1, 2) if channel_axis(images) == 1 else (0, 1)
    views = np.stack([_cropped(image.astype(np.float32), sides, random) for image in images])
    if mixed:
        shares = random.uniform(0, TUNING.most_mixed, (len(views), 1, 1, 1)).astype(np.float32)
        views += shares * (views[random.permutation(len(views))] - views)
    return (views if images.dtype.kind == "f" else np.rint(views)).astype(images.dtype)


def _cropped(image: Array, sides: tuple[int, int], random: np.random.Generator) -> Array:
    """A random part, enlarged by linear interpolation, and half of the time mirrored."""
    sharp = TUNING.smallest_crop_pixels / min(image.shape[side] for side in sides)
    zoom = random.uniform(np.clip(sharp, TUNING.smallest_crop, 1), 1)
    for side in sides:
        last, moved = image.shape[side] - 1, np.moveaxis(image, side, 0)
        places = last * (random.uniform(0, 1 - zoom) + np.linspace(0, zoom, last + 1))
        before = np.minimum(places.astype(np.intp), last - 1)
        shares = (places - before).astype(np.float32)[:, None, None]
        image = np.moveaxis((1 - shares) * moved[before] + shares * moved[before + 1], 0, side)
    return np.flip(image, sides[1]) if random.integers(2) else image
