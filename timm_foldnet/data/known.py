"""What we know about public datasets, which their class names give away in any layout."""

import re
from dataclasses import replace

from timm_foldnet.data.dataset import Dataset

CIFAR10_CLASSES = {"airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"}
_SOME_CIFAR100_CLASSES = {"aquarium_fish", "lawn_mower", "pickup_truck", "sweet_pepper", "willow_tree"}
_CIFAR100_ON_THE_HUB = {"cra": "crab"}
# zh-plus/tiny-imagenet gives these classes other WordNet ids than the original does. The pairs are NVIDIA ModelOpt's.
_TINY_IMAGENET_ON_THE_HUB = {
    "n02666347": "n02666196",
    "n03373237": "n02190166",
    "n04465666": "n04465501",
    "n04598010": "n04597913",
    "n07056680": "n04067472",
    "n07646821": "n01855672",
    "n07647870": "n03250847",
    "n07657664": "n07579787",
    "n07975909": "n02206856",
    "n08496334": "n02730930",
    "n08620881": "n03976657",
    "n08742578": "n02085620",
    "n12520864": "n02906734",
    "n13001041": "n07734744",
    "n13652335": "n03804744",
    "n13652994": "n02999410",
    "n13719102": "n01945685",
    "n14991210": "n07747607",
}
HUB_SPELLINGS = {original: hub for hub, original in (_CIFAR100_ON_THE_HUB | _TINY_IMAGENET_ON_THE_HUB).items()}


def is_wordnet_id(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


def with_known_facts(dataset: Dataset) -> Dataset:
    """Give the Hub's copies the original class names, in the Hub's order, and allow mirroring where it is safe."""
    names = set(dataset.classes)
    is_cifar100 = len(names) == 100 and names >= _SOME_CIFAR100_CLASSES
    corrections = {}
    if is_cifar100:
        corrections = _CIFAR100_ON_THE_HUB
    elif len(names) == 200 and not names & set(_TINY_IMAGENET_ON_THE_HUB.values()):
        corrections = _TINY_IMAGENET_ON_THE_HUB
    classes = [corrections.get(name, name) for name in dataset.classes]
    is_known = is_cifar100 or names == CIFAR10_CLASSES or all(map(is_wordnet_id, names))
    return replace(dataset, classes=classes, mirror=True if is_known and dataset.mirror is None else dataset.mirror)
