"""Measuring how models differ."""
