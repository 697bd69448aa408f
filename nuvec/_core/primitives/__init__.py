"""The primitives, a file per family. Their builders take valid nodes; `nuvec._frontend.ops` checks what users pass."""
