"""Products that are split over several devices."""
