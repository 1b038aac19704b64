"""Trainers' data set configs."""
