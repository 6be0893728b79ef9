"""Growing a host, whoever trains it: sites, seeds, sensors, the governor, observations, plans and export."""
