"""Saving trees to files and loading them."""

from nuvec.files.checkpoints import load, save
from nuvec.files.partial import PartialLoadWarning
from nuvec.files.spellings import save_safetensors, savez, savez_compressed

__all__ = ["PartialLoadWarning", "load", "save", "save_safetensors", "savez", "savez_compressed"]
