"""Ways to choose the penalty's factor, or its prior's scale."""
