"""Kernels in C++ for the CPU: convolution, and acting with a small policy. Both are optional."""
