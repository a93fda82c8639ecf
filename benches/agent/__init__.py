"""The parts of the agent benchmark, replay.py."""
