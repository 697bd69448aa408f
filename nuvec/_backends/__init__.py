"""Back ends run the plans that the compiler makes."""
