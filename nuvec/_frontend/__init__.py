"""What `nuvec` itself exports: arrays, ops, trees, transforms, files and `odeint`."""
