"""What the running node counts. Labels are fixed words and configured AE titles, never a sender's text."""

from prometheus_client import Counter

RECEIVED = Counter("dicomnode_objects_received", "Objects that were offered to the node.", ["outcome"])
SENT = Counter("dicomnode_objects_sent", "Objects that a destination has answered for.", ["destination", "outcome"])
REJECTED = Counter("dicomnode_connections_rejected", "Connections and associations that were turned away.", ["reason"])
