"""The HTTP server around the routes: connections, limits, access and stopping."""
