"""Scalar code: exactly rounded operations, and the recipes that both devices build from them."""
