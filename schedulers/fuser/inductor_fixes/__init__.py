"""Changes that make Inductor's own kernels, and cuBLAS's, faster or safer beside ours."""
