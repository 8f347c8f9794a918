"""CPU tensors as CUDA ones. Importing a module here imports PyTorch."""
