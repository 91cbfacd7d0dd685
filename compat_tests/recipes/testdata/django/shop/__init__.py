"""The application around the files of the recipe."""
