"""Reading and validation of .npy, .npz and HDF5 files of local features."""

import pickle
import re
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from voc_fv.errors import DataError
from voc_fv.sources import BagSource

DESCRIPTORS = np.arange(12).reshape(4, 3)
POSITIONS = np.array([[0, 10], [50, 20], [100, 30], [200, 40]])


def save_arrays(filename, **arrays):
    """Write `arrays` to the file `filename`, in the format of its suffix, and return its path."""
    if filename.endswith(".npy"):
        np.save(filename, *arrays.values())
    elif filename.endswith(".npz"):
        np.savez_compressed(filename, **arrays)
    else:
        with h5py.File(filename, "w") as file:
            file.update(arrays)
    return Path(filename)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", ">f4", "f8"])
@pytest.mark.parametrize(("filename", "key"), [("a.npy", "x"), ("a.npz", "arr_0"), ("a.h5", "descriptors")])
def test_numeric_dtypes_are_converted_to_float32(filename, key, dtype):
    vectors = (
        BagSource().load_file(save_arrays(filename, **{key: np.asfortranarray(DESCRIPTORS.astype(dtype))})).vectors
    )
    assert vectors.dtype == np.float32
    np.testing.assert_array_equal(vectors, DESCRIPTORS)


@pytest.mark.parametrize("filename", ["a.npz", "a.hdf5"])
@pytest.mark.parametrize(
    "position_arrays", [{"keypoints": POSITIONS, "image_size": [200, 40]}, {"positions": POSITIONS / [200, 40]}]
)
def test_frames_contain_relative_positions_and_log_scales(filename, position_arrays):
    path = save_arrays(filename, vectors=DESCRIPTORS, scales=[1, 2, 4, 8], responses=np.ones(4), **position_arrays)
    frames = BagSource(3, ("position", "scale")).load_file(path).frames
    np.testing.assert_array_equal(frames, [[0, 0.25, 0], [0.25, 0.5, 1], [0.5, 0.75, 2], [1, 1, 3]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "it has no 'positions'"),
        ({"positions": POSITIONS}, "no 'image_size'"),
        ({"positions": POSITIONS, "image_size": [40, 200]}, "outside its image_size (width, height), 40 x 200"),
        ({"positions": POSITIONS.T}, "must be (4, 2) finite numbers"),
        ({"positions": POSITIONS * np.nan}, "finite numbers"),
        ({"positions": POSITIONS / 200, "scales": np.zeros(4)}, "scales must be positive"),
    ],
)
def test_invalid_frames_are_rejected_only_if_required(arrays, message):
    path = save_arrays("a.npz", vectors=DESCRIPTORS, **arrays)
    strict_source = BagSource(3, ("position", "scale"))
    metadata = BagSource().read_metadata(path)
    assert not BagSource(3).get_incompatibility_reason(metadata) and BagSource(3).load_file(path).shape == (4, 3)
    assert message in strict_source.get_incompatibility_reason(metadata)
    with pytest.raises(DataError, match=rf"^a\.npz: .*{re.escape(message)}"):
        strict_source.load_file(path)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(7), "array[None]"),
        (np.float32(1), "of shape ()"),
        (np.ones((5, 0)), "of shape (5, 0)"),
        (np.ones((7, 7, 64)), "array.reshape(-1, array.shape[-1])"),
        (np.ones((40, 50, 3), np.uint8), "save it as PNG"),
        (np.ones((3, 40, 50)), "save it as PNG"),
        (np.array([["a"]]), "array of numbers"),
        (np.ones((2, 2), complex), "array of numbers"),
        (np.array([[1, 2], [3, np.nan]]), "descriptor 1 contains NaN"),
        (np.array([[1e300, 2], [3, 4]]), "descriptor 0 contains NaN, infinity"),
        (np.array([[1], [1, 2]], object), "pickled"),
        (None, "np.empty((0, D))"),
    ],
)
def test_invalid_array_error_names_the_file_and_cause(array, message):
    with pytest.raises(DataError, match=rf"^a\.npy: .*{re.escape(message)}"):
        BagSource().read_metadata(save_arrays("a.npy", x=array))


def test_invalid_file_error_names_the_file_and_cause():
    valid_contents = {
        filename: save_arrays(filename, vectors=np.ones((90, 9))).read_bytes()
        for filename in ("a.npy", "a.npz", "a.h5")
    }
    cases = [(content[:-40], "corrupt or truncated") for content in valid_contents.values()]
    cases += [
        (b"", "empty"),
        (b"1,2,3", "not an .npy"),
        (pickle.dumps(DESCRIPTORS), "pickled"),
        (
            save_arrays("b.npz", one=DESCRIPTORS, two=DESCRIPTORS).read_bytes(),
            "named 'vectors'. Its arrays: 'one', 'two'",
        ),
        (save_arrays("b.npz", positions=POSITIONS).read_bytes(), "named 'vectors'"),
        (save_arrays("b.h5", **{"1.jpg/descriptors": DESCRIPTORS}).read_bytes(), "a file for each image"),
        (save_arrays("b.h5", vectors=h5py.ExternalLink("a.h5", "vectors")).read_bytes(), "'vectors' is a link"),
    ]
    for content, message in cases:
        Path("c.h5").write_bytes(content)
        with pytest.raises(DataError, match=rf"^c\.h5: .*{re.escape(message)}"):
            BagSource().read_metadata(Path("c.h5"))


@pytest.mark.parametrize("shape", [(0,), (0, 0), (0, 3), (0, 9)])
def test_empty_bag_satisfies_all_requirements(shape):
    path = save_arrays("a.npy", x=np.empty(shape))
    source = BagSource(3, ("position",), True)
    assert not source.get_incompatibility_reason(source.read_metadata(path)) and source.load_file(path).shape == (0, 3)


def test_inferred_dim_distinguishes_transposed_bags_from_outliers():
    assert BagSource().infer_descriptor_dim([(9, 128), (0, 0), (30, 64), (12, 128)]) == 128
    assert BagSource().infer_descriptor_dim([(196, 64), (196, 64), (196, 32)]) == 64
    assert BagSource().infer_descriptor_dim([(128, 30), (128, 41), (128, 17)]) == 128
    assert "transpose" in BagSource(4).get_incompatibility_reason(
        BagSource().read_metadata(save_arrays("a.npy", x=DESCRIPTORS))
    )


@pytest.mark.parametrize("positions", [POSITIONS, POSITIONS.T])
def test_transposed_descriptors_are_detected_from_positions(positions):
    with pytest.raises(DataError, match=r"^a\.h5: .*3 x 4, and it has 4 positions.*transpose"):
        BagSource().read_metadata(save_arrays("a.h5", descriptors=DESCRIPTORS.T, keypoints=positions))
    assert BagSource().load_file(save_arrays("a.h5", descriptors=np.eye(4), keypoints=positions)).shape == (4, 4)


def test_file_modified_during_a_run_is_rejected():
    digest = BagSource().read_metadata(save_arrays("a.npy", x=DESCRIPTORS)).digest
    with pytest.raises(DataError, match="changed during the run"):
        BagSource().load_file(save_arrays("a.npy", x=DESCRIPTORS + 1), digest)


def test_relative_positions_are_not_divided_by_image_size():
    path = save_arrays("a.npz", vectors=DESCRIPTORS, positions=POSITIONS / [200, 40], image_size=[200, 40])
    np.testing.assert_array_equal(BagSource(3, ("position",)).load_file(path).frames[:, :2], POSITIONS / [200, 40])


def test_positions_from_minus_one_to_one_are_rejected():
    path = save_arrays("a.npz", vectors=DESCRIPTORS, positions=POSITIONS / [100, 20] - 1, image_size=[200, 100])
    with pytest.raises(DataError, match=r"\[-1, 1\]"):
        BagSource(3, ("position",)).load_file(path)


@pytest.mark.parametrize("target", ["/sift/values", "sift/values"])
def test_soft_link_is_followed(target):
    path = save_arrays("a.h5", vectors=h5py.SoftLink(target), responses=np.ones((4, 2)), **{"sift/values": DESCRIPTORS})
    np.testing.assert_array_equal(BagSource().load_file(path).vectors, DESCRIPTORS)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"vectors": h5py.ExternalLink("b.h5", "values")}, "'vectors' is a link"),
        ({"vectors": h5py.SoftLink("/other/values"), "other": h5py.ExternalLink("b.h5", "/")}, "'vectors' is a link"),
        ({"vectors": h5py.SoftLink("/missing")}, "'vectors' is a link"),
        ({"vectors": h5py.SoftLink("/vectors")}, "'vectors' is a link"),
        ({"vectors/values": DESCRIPTORS}, "groups"),
    ],
)
def test_unreadable_vectors_are_not_replaced_by_another_array(entries, message):
    save_arrays("b.h5", values=DESCRIPTORS)
    with pytest.raises(DataError, match=rf"^a\.h5: .*{message}"):
        BagSource().read_metadata(save_arrays("a.h5", responses=np.ones((4, 2)), **entries))


def test_only_array_is_read_when_it_has_an_alias():
    path = save_arrays("a.h5", sift=DESCRIPTORS, latest=h5py.SoftLink("/sift"))
    np.testing.assert_array_equal(BagSource().load_file(path).vectors, DESCRIPTORS)


def test_only_entry_that_is_an_external_link_is_named():
    with pytest.raises(DataError, match="'sift' is a link to another file"):
        BagSource().read_metadata(save_arrays("a.h5", sift=h5py.ExternalLink("b.h5", "values")))


def test_null_dataspace_is_an_empty_array():
    path = save_arrays("a.h5", vectors=h5py.Empty("f4"), positions=h5py.Empty("f4"))
    assert BagSource().read_metadata(path).row_count == 0
    assert BagSource(3, ("position",)).load_file(path).shape == (0, 3)
    assert (
        "position"
        in BagSource().read_metadata(save_arrays("b.h5", vectors=DESCRIPTORS, positions=h5py.Empty("f4"))).frame_errors
    )


@pytest.mark.parametrize("storage", ["contiguous", "chunked", "compressed", "npz"])
def test_large_declared_shape_is_rejected_before_allocation(storage):
    zeros = np.broadcast_to(np.float32(0), (140_000, 128))
    if storage == "npz":
        path = save_arrays("a.npz", vectors=zeros)
    else:
        with h5py.File(path := Path("a.h5"), "w") as file:
            if storage == "compressed":
                file.create_dataset("vectors", data=zeros, chunks=(10_000, 128), compression="gzip")
            elif storage == "chunked":
                file.create_dataset("vectors", zeros.shape, "f4", chunks=(4, 128))[:4] = 1
            else:
                file.create_dataset("vectors", zeros.shape, "f4")
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="'vectors' declares"):
            BagSource().read_metadata(path)
        assert tracemalloc.get_traced_memory()[1] < zeros.nbytes / 10
    finally:
        tracemalloc.stop()


def test_compressed_dataset_with_partial_edge_chunks_is_read():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("vectors", data=DESCRIPTORS, chunks=(3, 2), compression="gzip")
    np.testing.assert_array_equal(BagSource().load_file(Path("a.h5")).vectors, DESCRIPTORS)
