"""Simulation, labels, training, tuning and evaluation."""
