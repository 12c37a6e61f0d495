"""What `meetsafe demo` does."""
