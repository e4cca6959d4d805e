"""Live updates: a trainer publishes versions of its weights, and running models take them."""
