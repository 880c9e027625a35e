"""Plans into arrays: for loading, verifying and exporting."""
