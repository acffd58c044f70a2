"""The three ways to train: `fit`, `sweep`, and `variational` for a loop of the user's own.

Start at `fit.py`. All three are assembled from the stages in `engine`.
"""
