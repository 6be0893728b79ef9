"""The Numba source of the kernels. It is imported only to fill the cache."""
