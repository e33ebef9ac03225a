"""What depth, poses and lenses say together: whether they agree, and which frames overlap."""
