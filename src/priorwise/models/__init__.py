"""Runs a user's module at given weights, for one member or many, on the user's data."""
