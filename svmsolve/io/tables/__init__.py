"""CSV, ARFF and Parquet readers, and column preprocessing."""
