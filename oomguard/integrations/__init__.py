"""One thin adapter for each framework. They translate, and hold no policy."""
