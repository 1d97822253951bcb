"""Take back what a failed attempt did, and notice what cannot be taken back."""
