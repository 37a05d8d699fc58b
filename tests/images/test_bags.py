"""Detection of bags of descriptors that are passed as images."""

import cv2
import numpy as np
import pytest
from skimage import data

from voc_fv import DenseHog, ImageEncoder
from voc_fv.errors import DataError

IMAGES = [data.camera()[:200], data.coins()]


@pytest.mark.parametrize("estimator", [ImageEncoder(), DenseHog()], ids=repr)
@pytest.mark.parametrize("detector", [cv2.SIFT_create, cv2.ORB_create])
def test_opencv_descriptors_are_rejected_as_images(estimator, detector):
    bags = [detector().detectAndCompute(image, None)[1].astype(np.uint8) for image in IMAGES]
    with pytest.raises(DataError, match="FisherEncoder"):
        estimator.fit_transform([*bags, None])


def test_dense_hog_descriptors_are_rejected_as_images():
    bags = DenseHog(step=8).transform(IMAGES)
    for inputs in (bags, list(bags)):
        with pytest.raises(DataError, match="FisherEncoder"):
            ImageEncoder().fit(inputs)


@pytest.mark.parametrize("shapes", [[(90, 128), (90, 128)], [(90, 40), (70, 40)]])
def test_ambiguous_arrays_raise_a_warning(shapes, rng):
    with pytest.warns(UserWarning, match="look like bags"):
        DenseHog().transform([rng.integers(256, size=shape, dtype=np.uint8) for shape in shapes])


@pytest.mark.filterwarnings("error")
def test_images_with_the_width_of_a_descriptor_are_accepted():
    assert len(DenseHog().transform([image[:, :128] for image in IMAGES])) == 2


def test_empty_array_is_rejected():
    with pytest.raises(DataError, match="no pixels"):
        DenseHog().transform([np.zeros((0, 700), np.uint8)])[0]
