"""Where the engines differ: their own routes, errors and habits."""
