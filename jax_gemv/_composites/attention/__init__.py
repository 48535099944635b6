"""`dot_product_attention`: its arguments, its expansion in products, and its fused kernel."""
