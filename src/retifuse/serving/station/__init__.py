"""The reading station: the cases that the server keeps, and what the page shows of them."""
