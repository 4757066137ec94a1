"""Parse users' files: text, tables, data sets and logs."""
