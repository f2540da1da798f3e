"""Reads data as people hold it, by position, and places batches on devices."""
