"""Where the sizes of a sweep come from: suites, files and models."""
