"""Reading files into pixels with their patient, eye and frame, and preprocessing them."""
