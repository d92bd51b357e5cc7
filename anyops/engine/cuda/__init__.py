"""The NVIDIA target: the IR printed as CUDA C, compiled by NVRTC, on the caller's stream."""
