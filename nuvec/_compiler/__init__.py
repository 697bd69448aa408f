"""Simplify, fuse and plan memory. The result is a plan in a small loop language that knows no device."""
