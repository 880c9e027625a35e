"""One module for each file format of another tool."""
