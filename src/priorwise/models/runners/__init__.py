"""Runs a model at given weights."""
