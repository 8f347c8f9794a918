"""NVIDIA's compilers: where they are, what they make of a source, and what they say."""
