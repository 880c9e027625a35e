"""The client side of the checkpoint server's protocol."""
