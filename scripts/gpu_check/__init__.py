"""The parts of scripts/gpu-check. They need only the standard library of Python 3.11."""
