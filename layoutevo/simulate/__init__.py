"""Fitness: replaying a trace through pycachesim under a candidate's layouts."""
