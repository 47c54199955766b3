"""Raw memory for kernels. No address that is handled here leaves `ps.kernels`."""
