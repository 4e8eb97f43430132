"""Reading action masks from the many places where environments keep them."""
