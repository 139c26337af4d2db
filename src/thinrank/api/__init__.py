"""The public functions. Each checks its arguments and picks the route."""
