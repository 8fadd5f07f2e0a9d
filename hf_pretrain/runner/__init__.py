"""What every recipe does around its model and its collator."""
