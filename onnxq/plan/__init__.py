"""Every way of choosing bits and arithmetic. Each ends in a plan."""
