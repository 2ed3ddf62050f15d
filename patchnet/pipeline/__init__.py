"""Whole runs: the stages in order, their Trainers, the run folder, and the results."""
