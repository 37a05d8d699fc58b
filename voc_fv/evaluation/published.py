"""The results published by Daróczy, Benczúr and Rónyai (2013): 11-point AP on the VOC 2007 test set."""

from typing import NamedTuple

VOC_TRAINING_IMAGE_COUNT = 5011
VOC_TEST_IMAGE_COUNT = 4952


class PublishedResult(NamedTuple):
    """One column of the paper's Table 1: its title, and its mean average precision."""

    title: str
    map: float


TABLE_1 = {  # by the name of the bundled config that reproduces the column
    "llc": PublishedResult("LLC [5]", 0.573),
    "sv": PublishedResult("SV [5]", 0.582),
    "ifk": PublishedResult("IFK [19]", 0.553),
    "ifk-sp": PublishedResult("IFK [19]", 0.583),
    "ifk-fine-sp": PublishedResult("IFK [5]", 0.617),
    "exp1": PublishedResult("Exp 1", 0.579),
    "exp2": PublishedResult("Exp 2", 0.588),
}
TABLE_2_CONFIGS = ("exp2", "ifk-sp", "ifk-fine-sp")
# The AP of each class for each of `TABLE_2_CONFIGS`. None marks a value that is illegible in our copy of the paper.
TABLE_2: dict[str, tuple[float | None, ...]] = {
    "aeroplane": (0.801, 0.757, 0.789),
    "bicycle": (0.665, 0.648, 0.674),
    "bird": (0.509, 0.528, 0.519),
    "boat": (0.738, 0.706, 0.709),
    "bottle": (0.279, 0.300, 0.307),
    "bus": (0.646, 0.641, 0.721),
    "car": (0.811, 0.775, 0.799),
    "cat": (0.608, 0.555, 0.613),
    "chair": (0.520, 0.556, 0.559),
    "cow": (0.390, 0.418, 0.496),
    "diningtable": (None, None, None),
    "dog": (0.453, 0.417, 0.447),
    "horse": (0.780, 0.763, 0.788),
    "motorbike": (0.643, 0.644, 0.708),
    "person": (0.843, 0.827, 0.849),
    "pottedplant": (None, None, None),
    "sheep": (0.446, 0.397, None),
    "sofa": (None, None, None),
    "train": (0.779, 0.797, None),
    "tvmonitor": (0.529, 0.515, None),
}


def get_published_aps(config_name: str) -> tuple[str, dict[str, float | None]]:
    """Return the title of the Table 2 column for `config_name`, and its AP by class name.

    A config that is not in Table 2 gets the column of the paper's own method, Exp 2.
    """
    if config_name not in TABLE_2_CONFIGS:
        config_name = "exp2"
    column = TABLE_2_CONFIGS.index(config_name)
    return TABLE_1[config_name].title, {class_name: aps[column] for class_name, aps in TABLE_2.items()}
