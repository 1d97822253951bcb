"""This package guards a Lightning Fabric loop."""
