"""What CUDA does with operands on several devices, and with dtypes that it has no kernel for."""
