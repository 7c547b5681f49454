"""Newton's method for every family, link and penalty."""
