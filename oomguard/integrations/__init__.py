"""Each framework has a thin adapter here, which translates its calls into calls on the core."""
