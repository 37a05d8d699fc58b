"""Reads and writes stage files, which are HDF5, and caches the outputs of networks."""

from voc_fv.store.large_files import AppendableFile, ResumableMatrixFile
from voc_fv.store.network_outputs import DiskOutputCache, InMemoryOutputCache
from voc_fv.store.stage_file import (
    Header,
    NewerFormatError,
    StageFile,
    compute_digest,
    get_stored_values,
    is_hdf5,
    is_stage_file,
    open_serialized,
    open_stage_file,
    save_stage_file,
    serialize_stage_file,
)
