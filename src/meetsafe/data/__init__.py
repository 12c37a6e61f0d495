"""Images and labels, from whatever form users keep them in."""
