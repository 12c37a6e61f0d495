"""Files that hold many images: zip and tar archives, and parquet and Arrow tables."""
