"""Weight the parts' losses so that they add up to the whole batch's, and check that they do."""
