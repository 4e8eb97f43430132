"""Tables of logged steps as demonstrations: CSV, Parquet, Arrow, and Python objects."""
