"""What nuvec costs besides its kernels. Each part gives the lines of a Markdown table."""
