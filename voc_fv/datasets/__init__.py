"""Dataset loading: layout detection, labels, splits and groups."""

from voc_fv.datasets.loading import load_dataset, load_for_scoring, load_split
from voc_fv.datasets.types import Dataset, DataSettings, Split
