"""Data, hosts and families of instances."""
