"""The daemon: receive, catalogue, route, compute, send."""
