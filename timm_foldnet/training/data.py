"""A run's images: which are trained on, which are scored, and the loaders that fetch them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.splits import Subset, divide
from timm_foldnet.run_folder.folder import ImageRecord
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.training.recipes import Recipe

CROP_MARGIN = 1.5  # random crops are cut from a picture this many times the input's side
SIZE_SAMPLE = 16  # images


@dataclass(frozen=True)
class Subsets:
    train: Subset
    validation: Subset  # scored after each epoch
    scored: Subset  # gives the final score
    tuning: Subset | None  # may choose among weights, and calibrate them; never the test split

    @classmethod
    def arrange(cls, dataset: Dataset, held_out: np.ndarray, asked_for: bool, stops_early: bool) -> "Subsets":
        """`held_out` is a mask over the training images, and `asked_for` says that the user wants to score them."""
        train, held = divide(Subset.whole(dataset, "train"), held_out)
        scored = held if asked_for or not dataset.scored_on else Subset.whole(dataset, dataset.scored_on)
        tuning = held if len(held) else None if scored.name == "test" else scored
        return cls(train, held if stops_early else scored, scored, tuning)


def _have_the_size(images: Subset, preprocessing: Preprocessing) -> bool:
    """Whether a sample of the images is stored at exactly the model's input size."""
    _, height, width = preprocessing.input_size
    rows = images.sample(SIZE_SAMPLE).rows
    return all(images.split.image(int(row), (width + 1, height + 1)).size == (width, height) for row in rows)


class TrainingData:
    """Each loader decodes its images when it is first used."""

    def __init__(
        self,
        dataset: Dataset,
        record: ImageRecord,
        subsets: Subsets,
        preprocessing: Preprocessing,
        recipe: Recipe,
        runtime: Runtime,
        stream: bool | None,
    ) -> None:
        self.dataset, self.record, self.subsets, self.preprocessing = dataset, record, subsets, preprocessing
        self._enlarges = recipe.crop_scale < 1 and not _have_the_size(subsets.train, preprocessing)
        self._runtime, self._stream = runtime, stream
        self._loaders: dict[Subset, Loader] = {}

    @cached_property
    def train(self) -> Loader:
        """For random crops, it holds each whole picture at a larger size than the model's input, if it has more."""
        if not self._enlarges:
            return self._open(self.subsets.train, self.preprocessing)
        channels, height, width = self.preprocessing.input_size
        larger = channels, round(CROP_MARGIN * height), round(CROP_MARGIN * width)
        return self._open(self.subsets.train.detached(), replace(self.preprocessing, input_size=larger, crop_pct=1.0))

    def loader(self, subset: Subset) -> Loader:
        """Images as the saved model's config prepares them."""
        if subset not in self._loaders:
            if subset.split is not self.subsets.train.split:
                self._loaders[subset] = self._open(subset, self.preprocessing)
            elif self._enlarges:
                self._loaders[subset] = self._open(subset.detached(), self.preprocessing)
            else:
                self._loaders[subset] = self.train.over(subset)
        return self._loaders[subset]

    def _open(self, subset: Subset, preprocessing: Preprocessing) -> Loader:
        return Loader(subset, preprocessing, self._runtime.device, self._runtime.workers, self._stream)

    def repeats(self, subset: Subset) -> np.ndarray:
        """A mask of the images that are copies of ones that the model learns or has learnt."""
        return np.isin(subset.ids, self.record.learnt)
