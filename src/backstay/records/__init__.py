"""The structs that cross a process or a package."""
