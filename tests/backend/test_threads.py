import pytest
from threadpoolctl import ThreadpoolController

from voc_fv.backend import create_cpu_device


def test_map_limits_blas_to_one_thread_and_restores_the_thread_count():
    blas = ThreadpoolController().select(threading_layer="pthreads")
    if not blas.lib_controllers:
        pytest.skip("no BLAS with a process-wide thread count")

    def get_thread_counts(_=None):
        return {library.num_threads for library in blas.lib_controllers}

    with blas.limit(limits=2):
        assert list(create_cpu_device(2).map(get_thread_counts, range(3))) == [{1}] * 3
        assert get_thread_counts() == {2}
