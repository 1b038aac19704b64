"""A folder of pictures, with whatever lies beside them."""
