"""Wiring and the measures of its graph."""
