"""The node's web page, and the JSON API that it works through."""
