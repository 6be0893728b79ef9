"""Small hosts on a CPU: modules are lowered to primitive ops, which cached Numba kernels run."""
