"""One formula for every number of a split batch, and one check of its rows together against apart."""
