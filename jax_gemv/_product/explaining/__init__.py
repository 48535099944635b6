"""What `explain` reports: each product's plan, its source line and its copies."""
