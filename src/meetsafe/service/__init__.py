"""A guard behind HTTP. It needs the `serve` extra."""
