"""The parts of benchmarks/cpu.py. Each module has its cases, its timings and its table."""
