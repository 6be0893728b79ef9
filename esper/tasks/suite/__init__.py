"""`task=suite`: many data sets, hosts and sizes, across which no one recipe is best."""
