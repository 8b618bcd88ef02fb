"""Berth as the rollout engine of TRL, verl and ROLL. Each module imports its own framework."""
