"""One account for the runs and the statistics of a whole project."""
