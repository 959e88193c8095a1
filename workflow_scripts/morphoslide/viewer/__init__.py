"""The slide viewer's server and tiles."""
