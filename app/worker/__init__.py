"""Claims jobs and supervises the process that computes them."""
