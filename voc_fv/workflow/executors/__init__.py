"""The executor for a Dask cluster. Its base class, the local `Executor`, is in `voc_fv.model`."""
