"""Matrix products with one order of summation, whatever their shapes."""
