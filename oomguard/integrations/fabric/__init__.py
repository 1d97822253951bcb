"""A Lightning Fabric loop."""
