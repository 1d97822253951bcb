"""This package holds every use of Lightning's private API. A contract test fails when that changes."""
