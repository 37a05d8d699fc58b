"""NumPy and pandas inputs of the Python API."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_class_directories
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline

import voc_fv
from voc_fv.errors import DataError


@pytest.fixture
def model():
    return voc_fv.load_model(Path(__file__).parents[1] / "format-2", "cpu")


@pytest.mark.parametrize("shape", [(3, 48, 64), (48, 64, 5), (13, 48, 64)])
def test_ambiguous_3d_array_is_rejected(model, shape, rng):
    values = rng.integers(256, size=shape, dtype=np.uint8)
    with pytest.raises(DataError, match=r"list\(images\).*moveaxis"):
        model.predict(values)
    assert len(model.predict(list(values[:2]))) == 2


def test_fourth_band_is_rejected_and_alpha_is_composited(model, rng):
    values = rng.integers(256, size=(48, 64, 4), dtype=np.uint8)
    with pytest.raises(DataError, match="spectral band"):
        model.predict(values)
    assert len(model.predict([values[..., :-1], Image.fromarray(values)])) == 2
    values[..., 3] = np.where(values[..., 3] > 99, 255, 0)
    np.testing.assert_array_equal(model.scores(values), model.scores(Image.fromarray(values)))


def test_estimator_accepts_a_stack_of_gray_images():
    assert len(voc_fv.DenseHog().transform(np.zeros((3, 48, 48), np.uint8))) == 3


def test_pipeline_preserves_the_pandas_index(rng):
    paths = sorted(write_class_directories(Path("photos"), 2).glob("*/*"))
    table = pd.DataFrame({"path": paths, "age": range(6)}, index=rng.permutation(6))
    pipeline = make_pipeline(voc_fv.DenseHog([4]), voc_fv.FisherEncoder(2, pca_dim=4, random_state=0))
    expected = pipeline.fit_transform(paths)
    pipeline.set_output(transform="pandas")
    assert pipeline.fit_transform(table["path"]).index.equals(table.index)
    assert pipeline.transform(table["path"]).index.equals(table.index)
    columns = make_column_transformer((pipeline, "path"), ("passthrough", ["age"])).set_output(transform="pandas")
    np.testing.assert_allclose(columns.fit_transform(table), np.column_stack([expected, table["age"]]))
