"""The archive for a support case or an RMA."""
