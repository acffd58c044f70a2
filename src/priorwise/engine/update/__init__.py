"""The update of the variational parameters."""
