"""Runs the sources, keeps the ledger, and takes the operator's orders about health."""
