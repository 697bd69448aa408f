"""Saving trees to files and loading them."""

from nuvec._frontend.files.checkpoints import load, save
from nuvec._frontend.files.partial import PartialLoadWarning
from nuvec._frontend.files.spellings import save_safetensors, savez, savez_compressed

__all__ = ["PartialLoadWarning", "load", "save", "save_safetensors", "savez", "savez_compressed"]
