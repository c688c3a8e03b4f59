"""What `benchmark.py` and `benchmark_cases.py` share: running samplers, measuring and reporting."""
