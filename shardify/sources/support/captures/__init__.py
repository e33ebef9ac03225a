"""What the formats that list photographs with their cameras have in common."""
