"""PyTorch's C++ extensions on the stand-in runtime. Importing a module here imports PyTorch."""
