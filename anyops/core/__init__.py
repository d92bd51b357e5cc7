"""Rules on shapes, dtypes and options that involve no array library."""
