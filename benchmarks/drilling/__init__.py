"""The parts of benchmarks/drills.py."""
