"""The functions that `meetsafe` exports. They check their arguments and hand the work on."""
