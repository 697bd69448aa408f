"""Nodes, scopes, the primitive record and tapes."""
